"""A Jinja template, applied as `transformers` applies it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from ...core.conversation import Tool
from ..samples import SAMPLE_QUESTION, SAMPLE_TOOL, TemplateMessage, sample_call, sample_result
from ..spelling import Spelling
from .quick_jinja import QuickJinja

_ANSWER: TemplateMessage = {"role": "assistant", "content": " An answer.\n"}
_TURNS = (
    _ANSWER,
    *(_ANSWER | {key: "A thought."} for key in ("reasoning_content", "thinking", "reasoning")),
    *(Spelling().of(sample_call()) | {"content": content} for content in ("", None)),
)


class Jinja:
    name = "Jinja"
    renders_messages_apart = True

    def __init__(self, tokenizer: Any, *, bypass_class: bool) -> None:
        """`bypass_class` is for a class that would ignore the template. Others may prepare variables for it."""
        from transformers import PreTrainedTokenizerBase

        kind = PreTrainedTokenizerBase if bypass_class else type(tokenizer)
        self._apply = partial(kind.apply_chat_template, tokenizer, tokenize=False)
        self.source: str = tokenizer.get_chat_template(tools=[SAMPLE_TOOL])
        self.code = self.source
        self.quick: QuickJinja | None = None
        is_plain = kind.apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
        if is_plain and isinstance(tokenizer.chat_template, str):
            # It leans on the inside of transformers. A bad template is reported when it is used.
            with suppress(Exception):
                quick = QuickJinja(tokenizer, self.source)
                self.quick = quick if self._agrees_with(quick) else None

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, arguments: dict[str, Any]) -> str:
        if self.quick and not arguments.get("continue_final_message"):
            variables = {name: value for name, value in arguments.items() if name != "continue_final_message"}
            return self.quick.render(messages, tools, variables)
        return str(self._apply(messages, tools=tools, **arguments))

    def _agrees_with(self, quick: QuickJinja) -> bool:
        switches: tuple[dict[str, Any], ...] = ({}, {"add_generation_prompt": True, "enable_thinking": False})
        for turn, tools, variables in product(_TURNS, (None, [SAMPLE_TOOL]), switches):
            messages = [
                SAMPLE_QUESTION.as_chat(),
                turn,
                *([sample_result("A result.").as_chat()] if "tool_calls" in turn else []),
            ]
            theirs = _text_or_none(partial(self._apply, messages, tools=tools, **variables))
            if _text_or_none(partial(quick.render, messages, tools, variables)) != theirs:
                return False
        return True


def _text_or_none(render: Callable[[], Any]) -> Any:
    with suppress(Exception):  # a template is a program, and can raise anything
        return render()
    return None
