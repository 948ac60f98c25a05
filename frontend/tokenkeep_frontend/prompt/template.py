"""A model's chat template. What it needs is found by trying, not listed for each model."""

import inspect
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenkeep.formats import Format

from ..core.conversation import Conversation
from ..core.messages import Message, Tool
from ..encoding.markers import SEAM
from ..errors import ApiError, bad_request
from .escaping import Escaper, as_written
from .renderers.base import Missing, Renderer
from .reshaping.missing import first_missing
from .reshaping.needs import Needs
from .reshaping.reshape import reshape
from .reshaping.veil import unveil
from .samples import SAMPLE_ARGUMENTS, SAMPLE_NAME, SAMPLE_QUESTION, SAMPLE_TOOL, sample_call
from .thinking import Thinking
from .tools import ToolFitter

__all__ = ["SAMPLE_ARGUMENTS", "SAMPLE_NAME", "SAMPLE_QUESTION", "SAMPLE_TOOL", "Template", "sample_call"]


class _Refused(Exception):
    """The template raised."""


class Template:
    def __init__(self, renderer: Renderer, defaults: dict[str, Any] | None = None) -> None:
        """`defaults` are for the variables that a request does not set."""
        self.renderer = renderer
        self.source = renderer.source
        self._reserved = _reserved_names()
        self.defaults = {name: value for name, value in (defaults or {}).items() if name not in self._reserved}
        self.format = Format()
        """How the model writes a turn. It is detected by rendering, and so is set afterwards."""
        self.escaper = Escaper()
        """Likewise."""

        self._no_tools: list[Tool] | None = None
        if not self._try([SAMPLE_QUESTION], []):  # some loop over their tools without looking
            self._no_tools = []
        self._thinking = Thinking(self._try, renderer.code, self.defaults)
        thinking_on = self._thinking.translate({"thinking": True, "enable_thinking": True})
        self.needs = Needs(partial(self._try, **thinking_on), renderer.code)
        self._tools = ToolFitter(self._try)
        self.shows_tools = self._tools.shows_tools
        self.shows_reasoning = self.needs.shows_reasoning
        self.switches_thinking = self._thinking.has_switch

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: dict[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt's text, for messages from `clean_messages`. What cannot be in it is a 400."""
        if isinstance(self.renderer, Missing):
            raise bad_request("messages", self.renderer.problem)
        if reserved := self._reserved.intersection(variables or ()):
            raise bad_request(f"chat_template_kwargs.{min(reserved)}", "this name is reserved")
        variables = self.defaults | self._thinking.translate(self.escaper.instructions(variables or {}))
        arguments = variables | {
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        # Samples cannot show what a template does about particular text, so a failure gets a second, wary try.
        try:
            text = self._render(messages, tools, arguments, wary=False)
            if self._first_missing(messages, text) is None:
                return text
        except _Refused:
            pass
        try:
            text = self._render(messages, tools, arguments, wary=True)
        except _Refused as refusal:
            culprit = self._culprit(messages, tools, variables)
            raise bad_request(culprit, f"the model's chat template refused this: {refusal}") from None
        self.check_shown(messages, text)
        return text

    def render_for(self, conversation: Conversation, messages: list[Message]) -> str:
        """As `render`, with these messages in place of the conversation's."""
        return self.render(
            messages,
            conversation.tools,
            conversation.variables,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )

    def sample(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """What the template makes of these very messages, or nothing if it refuses."""
        return self._try(messages, [], **self.defaults | self._thinking.translate(variables))

    def check_shown(self, messages: list[Message], text: str, start: int = 0) -> None:
        """Raises unless `text` has the messages from index `start` on."""
        index = self._first_missing(messages, text, start)
        if index is not None:
            raise bad_request(f"messages[{index}]", "the model's chat template leaves this message out")

    def _first_missing(self, messages: list[Message], text: str, start: int = 0) -> int | None:
        """Both sides are compared as they were written. Only a message with an image is not so already."""
        text = text.replace(SEAM, "")
        if first_missing(messages, text, self.needs, self.format, start) is None:
            return None
        written = [each | {"content": as_written(each["content"])} for each in messages]
        return first_missing(written, text, self.needs, self.format, start)

    def _render(self, messages: list[Message], tools: list[Tool], arguments: dict[str, Any], *, wary: bool) -> str:
        continued = arguments.get("continue_final_message", False)
        try:
            history = reshape(
                messages, self.needs, self.format, self.escaper, with_tools=bool(tools), continued=continued, wary=wary
            )
            shown = self.escaper.instructions([self._tools.fit(tool, wary=wary) for tool in tools])
        except RecursionError:
            raise _Refused("it is nested too deeply") from None
        return self.escaper.settle(self._apply(history, shown, arguments))

    def _culprit(self, messages: list[Message], tools: list[Tool], variables: dict[str, Any]) -> str:
        """The field that the template refuses."""

        def refuses(messages: list[Message], tools: list[Tool], variables: dict[str, Any]) -> bool:
            try:
                self._render(messages, tools, variables | {"add_generation_prompt": True}, wary=True)
            except _Refused:
                return True
            return False

        question = [SAMPLE_QUESTION]
        if refuses(question, [], variables) and not refuses(question, [], {}):
            pairs = list(variables.items())
            name = pairs[_first_refused(len(pairs), lambda count: refuses(question, [], dict(pairs[:count])))][0]
            return name if name == "reasoning_effort" else f"chat_template_kwargs.{name}"
        if tools and refuses(question, tools, variables) and not refuses(question, [], variables):
            return f"tools[{_first_refused(len(tools), lambda count: refuses(question, tools[:count], variables))}]"
        return f"messages[{_first_refused(len(messages), lambda count: refuses(messages[:count], tools, variables))}]"

    def _apply(self, messages: list[Message], tools: list[Tool], arguments: dict[str, Any]) -> str:
        try:
            text = self.renderer.render(messages, tools or self._no_tools, arguments)
        except ApiError:
            raise
        except TemplateSyntaxError as error:
            raise ValueError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise _Refused(as_written(str(error))) from None
        return unveil(text)

    def _try(self, messages: list[Message], tools: list[Tool], /, **variables: Any) -> str:
        try:
            return self._apply(messages, tools, variables)
        except _Refused:
            return ""


def _first_refused(length: int, refuses_first: Callable[[int], bool]) -> int:
    """The index of the item with which a list comes to be refused; the last, if no shorter list is."""
    return bisect_left(range(1, length), True, key=refuses_first)


def _reserved_names() -> set[str]:
    """As variables, these would change how the template is applied, or replace what it is given."""
    from transformers import PreTrainedTokenizerBase

    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return {*arguments, "messages", "conversations", "bos_token", "eos_token", "image_prompts"} - {"documents"}
