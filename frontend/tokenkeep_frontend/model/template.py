"""A model's chat template. What shape it wants its history in is found by trying, not listed for each model."""

import inspect
import json
import re
from typing import Any

import msgspec
from jinja2 import TemplateSyntaxError

from ..errors import bad_request
from .messages import Message, Tool

SAMPLE_NAME = "sample_tool"
SAMPLE_ARGUMENTS = {"text": "sample value", "count": 1}
SAMPLE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": SAMPLE_NAME,
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "Text."},
                "count": {"type": "integer", "description": "A count."},
            },
        },
    },
}
SAMPLE_QUESTION: Message = {"role": "user", "content": "A sample question."}

_PROBE = "probe text"
_THINKING_ON = {"thinking": True, "enable_thinking": True}
_AS_PART = "content part"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", _AS_PART)


def sample_call(arguments: Any = SAMPLE_ARGUMENTS, **fields: Any) -> Message:
    call = {"id": "sample123", "type": "function", "function": {"name": SAMPLE_NAME, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


class Template:
    def __init__(self, tokenizer: Any, replacement: str | None = None, defaults: dict[str, Any] | None = None) -> None:
        """`defaults` are for the variables that a request does not set."""
        self._tokenizer = tokenizer
        self._reserved = _reserved_names()
        self.defaults = {name: value for name, value in (defaults or {}).items() if name not in self._reserved}
        if replacement is not None:
            if not replacement.strip():
                raise ValueError("the chat template is empty")
            tokenizer.chat_template = replacement
        self.source: str = tokenizer.get_chat_template(tools=[SAMPLE_TOOL]) if tokenizer.chat_template else ""
        self.shows_tools = SAMPLE_NAME in self._try()
        self._fills_tools = not self._try(tools=[{"type": "function", "function": {"name": SAMPLE_NAME}}])

        spelled = json.dumps(SAMPLE_ARGUMENTS)
        from_dict = self._try(sample_call(content=""))
        self._takes_dicts = "sample value" in from_dict and str(SAMPLE_ARGUMENTS) not in from_dict
        self._takes_strings = spelled in self._try(sample_call(spelled, content=""))
        arguments = SAMPLE_ARGUMENTS if self._takes_dicts else spelled
        # The wrong spelling of "no content" raises, prints None, or adds an empty turn.
        spellings: list[Message] = [{"content": ""}, {}, {"content": None}]
        self._no_content = min(spellings, key=lambda each: len(self._try(sample_call(arguments, **each))) or 1e9)

        silent = sample_call(arguments, content="")
        tried = {key: self._try(_with_reasoning(silent, key, _PROBE)) for key in _REASONING_KEYS}
        # In quotes, it is only the template printing a structure that it does not know.
        shown = [key for key, text in tried.items() if re.search(f"(?<!['\"]){_PROBE}", text)]
        self.shows_reasoning = bool(shown)
        self._reasoning_key = (shown or _REASONING_KEYS)[0]
        both = _with_reasoning(sample_call(arguments, content=_PROBE), self._reasoning_key, _PROBE)
        self._one_text_beside_calls = self.shows_reasoning and not self._try(both)
        developer = [{"role": "developer", "content": _PROBE}, SAMPLE_QUESTION]
        self._knows_developer = "developer" in self.source and _PROBE in self._try(conversation=developer)

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: dict[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt's text, for messages from `clean_messages`."""
        if not self.source:
            raise bad_request("messages", "this model has no chat template: start with --chat-template FILE")
        if reserved := self._reserved.intersection(variables or ()):
            raise bad_request(f"chat_template_kwargs.{min(reserved)}", "this name is reserved")
        history = self._history(messages)
        if self._fills_tools:
            empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
            tools = [{**tool, "function": {**empty, **tool["function"]}} for tool in tools]
        try:
            return self._apply(
                history,
                tools,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **self.defaults | (variables or {}),
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise bad_request("messages", f"the model's chat template refused them: {error}") from None

    def _apply(self, conversation: list[Message], tools: list[Tool], **arguments: Any) -> str:
        return str(self._tokenizer.apply_chat_template(conversation, tools=tools or None, tokenize=False, **arguments))

    def _try(self, *turns: Message, conversation: list[Message] | None = None, tools: list[Tool] | None = None) -> str:
        """What the template makes of a sample, or nothing if it refuses."""
        try:
            return self._apply(conversation or [SAMPLE_QUESTION, *turns], tools or [SAMPLE_TOOL], **_THINKING_ON)
        except TemplateSyntaxError as error:
            raise ValueError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except Exception:
            return ""

    def _history(self, messages: list[Message]) -> list[Message]:
        history: list[Message] = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                history.append(self._assistant(dict(message), f"messages[{index}]"))
            elif message["role"] != "developer":
                history.append(message)
            elif history and history[-1]["role"] in ("system", "developer"):  # many templates read only the first
                history[-1] = {**history[-1], "content": f"{history[-1]['content']}\n\n{message['content']}"}
            else:
                history.append(message if self._knows_developer else {**message, "role": "system"})
        return history

    def _assistant(self, message: Message, where: str) -> Message:
        reasoning = message.pop("reasoning_content", "")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [self._call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
            if reasoning and message["content"] and self._one_text_beside_calls:
                reasoning, message["content"] = f"{reasoning}\n\n{message['content']}", ""
            if not message["content"]:
                del message["content"]
                message |= self._no_content
        return _with_reasoning(message, self._reasoning_key, reasoning) if reasoning else message

    def _call(self, call: dict[str, Any], where: str) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict) and self._takes_strings and not self._takes_dicts:
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str) and self._takes_dicts:
            try:
                arguments = msgspec.json.decode(arguments, type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError) as error:
                if not self._takes_strings:
                    raise bad_request(f"{where}.function.arguments", f"expected a JSON object: {error}") from None
        return {**call, "function": {**call["function"], "arguments": arguments}}


def _reserved_names() -> set[str]:
    """As variables, these would change how the template is applied, or replace what it is given."""
    from transformers import PreTrainedTokenizerBase

    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return {*arguments, "messages", "conversations", "bos_token", "eos_token"} - {"documents"}


def _with_reasoning(message: Message, key: str, reasoning: str) -> Message:
    if key != _AS_PART:
        return {**message, key: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message.get("content") or ""}]
    return {**message, "content": parts}
