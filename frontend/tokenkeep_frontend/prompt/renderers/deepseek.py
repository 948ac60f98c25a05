"""DeepSeek V4's and V4.1's prompts, from the maker's `deepseek-recipe`. Only imported where that is installed."""

import json
import re
from typing import Any

import deepseek_recipe as recipe
from tokenizers import Tokenizer

from ...core.conversation import Tool
from ...encoding.encoder import Encoder
from ..escaping import as_written
from ..samples import SAMPLE_QUESTION, SAMPLE_TOOL, TemplateMessage, sample_call
from .base import source_for

_CONTEXT = 1 << 20
_OPENING = 2  # the markers that end a prompt: the assistant's, and one that opens or closes its reasoning
_BUDGET = re.compile(r"(?<=Reasoning Effort: )\d+")


class DeepSeek:
    code = "thinking"
    renders_messages_apart = True

    def __init__(self, version: str, tokenizer: Any, encoder: Encoder) -> None:
        self.name = f"deepseek-recipe {recipe.__version__} for {version}"
        self.source = source_for(self.name)
        self._encoder = encoder
        self._is_v41 = version == "V4.1"
        self._model = "DeepSeek-V4.1-Flash" if self._is_v41 else "DeepSeek-V4-Pro"
        self._encoding = recipe.DeepseekV41Encoding() if self._is_v41 else recipe.DeepseekV4Encoding()
        # The same vocabulary, shared and not copied, without the added tokens.
        full = tokenizer.backend_tokenizer
        self._plain = Tokenizer(full.model)
        self._plain.normalizer, self._plain.pre_tokenizer = full.normalizer, full.pre_tokenizer

    def lacking_marker(self) -> str | None:
        """A marker that prompts need but that the tokenizer has no token for, if there is one."""
        rendered = self._render(
            [SAMPLE_QUESTION.as_chat(), sample_call().as_chat()], [SAMPLE_TOOL], True, None, continued=False
        )
        markers = (rendered.prompt[start:end] for start, end in rendered.special_ranges)
        return next((each for each in markers if self._encoder.vocabulary.marker_id(each.encode()) is None), None)

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, arguments: dict[str, Any]) -> str:
        thinking = bool(arguments.get("thinking"))  # off unless asked for, as in SGLang
        continued = arguments.get("continue_final_message", False)
        level, budget = self._effort(arguments.get("reasoning_effort"))
        # The recipe says which markers are its own, so it needs no seams.
        rendered = self._render(as_written(messages), as_written(tools or []), thinking, level, continued=continued)
        prompt, markers = rendered.prompt, rendered.special_ranges
        if not continued and not arguments.get("add_generation_prompt"):
            prompt, markers = prompt[: markers[-_OPENING][0]], markers[:-_OPENING]
        return self._exact(prompt, markers, budget if thinking else None)

    def _render(
        self, messages: list[TemplateMessage], tools: list[Tool], thinking: bool, level: str | None, *, continued: bool
    ) -> recipe.RenderedPrompt:
        # The recipe's request conversion refuses a call that has no result yet, so it is used for the settings alone.
        body = {
            "model": self._model,
            "messages": [SAMPLE_QUESTION.as_chat()],
            "tools": tools or None,
            "reasoning_effort": level,
            "thinking": {"type": "enabled" if thinking else "disabled"},
        }
        settings = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions()).conversation
        shown = [each for each in messages if each["role"] != "system" or each["content"]]
        conversation = recipe.Conversation(
            [_message(each, thinking=thinking, continued=continued and each is messages[-1]) for each in shown],
            thinking_mode=thinking,
            tools=settings.tools,
            reasoning_effort=settings.reasoning_effort,
        )
        return self._encoding.render_conversation(conversation)

    def _effort(self, effort: Any) -> tuple[str | None, int | None]:
        """The name of a level, or a number from 1 to 100 to write in place of the default level's."""
        if effort is None or isinstance(effort, str):
            return effort, None
        if not self._is_v41:
            raise ValueError("DeepSeek V4 takes the name of a level, such as low, high or max")
        if type(effort) is float and 0 <= effort <= 1:
            return None, max(1, round(effort * 100))
        if type(effort) is int and 1 <= effort <= 100:
            return None, effort
        raise ValueError("expected the name of a level, a fraction up to 1.0, or a whole number from 1 to 100")

    def _exact(self, prompt: str, markers: list[tuple[int, int]], budget: int | None) -> str:
        """Keep the text between the recipe's own markers from being encoded as markers, and write in the budget."""
        parts, position = [], 0
        for start, end in [*markers, (len(prompt), len(prompt))]:
            text = prompt[position:start]
            if budget and text:  # the effort is stated in the prompt's first text
                text, budget = _BUDGET.sub(str(budget), text, count=1), None
            parts += [self._as_plain(text), prompt[start:end]]
            position = end
        return "".join(parts)

    def _as_plain(self, text: str) -> str:
        if not self._encoder.markers.are_in(text):
            return text
        self._encoder.refuse_if_longer(text, _CONTEXT)
        return self._encoder.pin(self._plain.encode(text).ids)


def _message(message: TemplateMessage, *, thinking: bool, continued: bool) -> recipe.Message:
    content = message["content"]
    match message["role"]:
        case "system":
            return recipe.SystemMessage(content)
        case "user":
            return recipe.UserMessage(content)
        case "tool":
            return recipe.ToolMessage(content, message["tool_call_id"])
        case "assistant":
            calls = [
                recipe.ToolCall(call["id"], call["function"]["name"], _as_text(call["function"]["arguments"]))
                for call in message.get("tool_calls", ())
            ]
            reasoning = message.get("reasoning_content", "") if thinking else None
            return recipe.AssistantMessage(content, reasoning, calls or None, prefix=continued)
    raise ValueError(f"there is no role {message['role']}")


def _as_text(arguments: str | dict[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
