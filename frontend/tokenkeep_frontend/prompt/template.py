"""A model's chat template. What it needs is found by trying, not listed for each model."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateSyntaxError
from msgspec.json import encode
from msgspec.structs import replace

from tokenkeep.events import Notice
from tokenkeep.formats import Format

from ..core.cache import OBJECTS_PER_JSON_BYTE, Cache
from ..core.conversation import NO_TOOLS, Conversation, Tool, Tools
from ..core.messages import Message
from ..encoding.encoder import Encoder
from ..encoding.markers import SEAM
from ..errors import ApiError, bad_request
from .efforts import EFFORT
from .escaping import Escaper, as_written, visible
from .hints import KEEPS_REASONING, Hints
from .renderers.base import Missing, Renderer
from .reshaping import reshape
from .reshaping.markup import Parts, split
from .reshaping.missing import first_missing
from .reshaping.needs import Needs
from .samples import SAMPLE_QUESTION, SAMPLE_TOOL, SAMPLE_TOOLS, TemplateMessage
from .thinking import Thinking
from .tools import ToolFitter


class _Refused(Exception):
    """The template raised."""


class Template:
    def __init__(self, renderer: Renderer, encoder: Encoder, defaults: dict[str, Any], cache: Cache) -> None:
        """`defaults` are for the variables that a request does not set."""
        self.renderer = renderer
        self.encoder = encoder
        self.source = renderer.source
        self._cache = cache
        self._reserved = _reserved_names()
        self.defaults = {name: value for name, value in defaults.items() if name not in self._reserved}
        self.format = Format()
        """How the model writes a turn. It is detected by rendering, and so is set afterwards."""
        self.escaper = Escaper()
        """The escaper depends on the format, and so is also set afterwards."""

        self._no_tools: list[Tool] | None = None
        if not self._try([SAMPLE_QUESTION.as_chat()], []):  # some templates loop over `tools` without checking for None
            self._no_tools = []
        self._thinking = Thinking(self._try, renderer.code, self.defaults)
        self.needs = Needs(partial(self._try, **self._thinking.on), renderer.code)
        self._hints = Hints(self._try_hint, renderer.code, self._thinking.on)
        self._tools = ToolFitter(self._try)
        self.shows_tools = self._tools.shows_tools
        self.shows_reasoning = self.needs.shows_reasoning
        self.switches_thinking = self._thinking.has_switch

    def render(self, conversation: Conversation) -> str:
        """The prompt's text, ignoring the prefix and images. Anything that the template cannot show is a 400."""
        text = self.render_plainly(conversation)
        return self.render_defensively(conversation) if text is None else text

    def render_plainly(self, conversation: Conversation) -> str | None:
        """Returns None if the template refuses or drops a message. Samples cannot predict that for every text."""
        try:
            text = self._render(conversation, defensive=False)
        except _Refused:
            return None
        return text if self._first_missing(conversation.messages, text) is None else None

    def render_defensively(self, conversation: Conversation) -> str:
        try:
            text = self._render(conversation, defensive=True)
        except _Refused as refusal:
            culprit = self._culprit(conversation)
            raise bad_request(culprit, f"the model's chat template refused this: {refusal}") from None
        self.check_shown(conversation.messages, text)
        return text

    def render_sample(self, like: Conversation, *turns: Message) -> str:
        """These turns after a short question, under the conversation's variables and with no generation prompt."""
        sample = Conversation(
            messages=(SAMPLE_QUESTION, *turns),
            tools=SAMPLE_TOOLS if like.tools else NO_TOOLS,
            variables=like.variables,
            add_generation_prompt=False,
        )
        return self.render(sample)

    def apply(self, messages: list[TemplateMessage], variables: dict[str, Any]) -> str:
        """What the template makes of these very messages, or nothing if it refuses."""
        return self._try(messages, [], **self._translated(variables))

    def unfollowed_hints(self, conversation: Conversation) -> list[Notice]:
        places = [where for where, name in conversation.hints.items() if not self._follows(name, conversation)]
        if not places:
            return []
        return [Notice("hint_not_followed", f"this prompt has no way to follow {' or '.join(places)}")]

    def check_shown(self, messages: Sequence[Message], text: str, start: int = 0) -> None:
        """Raises unless `text` has the messages from index `start` on."""
        index = self._first_missing(messages, text, start)
        if index is not None:
            raise bad_request(messages[index].where, "the model's chat template leaves this message out")

    def split(self, text: str) -> Parts | None:
        """The reasoning and the answer in an assistant's text, if it has them as the model wrote them."""
        return split(text, self.needs, self.format)

    def _translated(self, variables: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | self._hints.translate(self._thinking.translate(variables))

    def _follows(self, name: str, conversation: Conversation) -> bool:
        variables, with_tools = conversation.variables, bool(conversation.tools)
        if name not in variables or conversation.is_given_whole:
            return False
        if name == EFFORT:
            return self._thinking.has_efforts
        if name == KEEPS_REASONING and conversation.prefix:  # earlier tokens stand, reasoning and all
            return bool(variables[name])

        def probe() -> bool:
            return self._hints.is_followed(name, self._translated(variables), with_tools)

        known_by = encode(variables)
        return self._cache.get_or_make(("hint", name, known_by, with_tools), probe, lambda _: len(known_by))

    def _try_hint(self, messages: Sequence[Message], with_tools: bool, variables: dict[str, Any]) -> str:
        spelled, tools = list(map(self.needs.spelling.of, messages)), [SAMPLE_TOOL] if with_tools else []
        return self._try(spelled, tools, **variables | {"add_generation_prompt": True})

    def _first_missing(self, messages: Sequence[Message], text: str, start: int = 0) -> int | None:
        """The index of the first message that `text` lacks. Image markers hold invisible letters, hence the retry."""
        text = text.replace(SEAM, "")
        if first_missing(messages, text, self.needs, self.format, start) is None:
            return None
        written = [replace(each, text=as_written(each.text)) for each in messages]
        return first_missing(written, text, self.needs, self.format, start)

    def _render(self, conversation: Conversation, *, defensive: bool) -> str:
        if isinstance(self.renderer, Missing):
            raise bad_request("messages", self.renderer.problem)
        if reserved := self._reserved.intersection(conversation.variables):
            raise bad_request(f"chat_template_kwargs.{min(reserved)}", "this name is reserved")
        continued, tools = conversation.continue_final_message, conversation.tools
        try:
            variables = self.escaper.instructions(conversation.variables)
            history = reshape(conversation, self.needs, self.format, self.escaper, defensive=defensive)
            shown = self._shown(tools, defensive) if tools else []
        except RecursionError:
            raise _Refused("it is nested too deeply") from None
        arguments = self._translated(variables)
        arguments["add_generation_prompt"] = conversation.add_generation_prompt and not continued
        arguments["continue_final_message"] = continued
        return self.escaper.settle(self._apply(list(map(self.needs.spelling.of, history)), shown, arguments))

    def _shown(self, tools: Tools, defensive: bool) -> list[Tool]:
        def fit() -> list[Tool]:
            fitted = [self._tools.fit(tool, defensive=defensive) for tool in tools.definitions]
            return list(self.escaper.instructions(fitted))

        key = "tools", tools.json, defensive, self.escaper
        return self._cache.get_or_make(key, fit, lambda _: OBJECTS_PER_JSON_BYTE * len(tools.json))

    def _culprit(self, conversation: Conversation) -> str:
        """The field that the template refuses."""
        messages, tools, variables = conversation.messages, conversation.tools, conversation.variables

        def refuses(messages: Sequence[Message], count: int, variables: dict[str, Any]) -> bool:
            trial = Conversation(messages=tuple(messages), tools=Tools(tools.definitions[:count]), variables=variables)
            try:
                self._render(trial, defensive=True)
            except _Refused:
                return True
            return False

        question, all_tools = [SAMPLE_QUESTION], len(tools.definitions)
        if refuses(question, 0, variables) and not refuses(question, 0, {}):
            pairs = list(variables.items())
            name = pairs[_first_refused(len(pairs), lambda count: refuses(question, 0, dict(pairs[:count])))][0]
            return name if name == EFFORT else f"chat_template_kwargs.{name}"
        if tools.places and refuses(question, all_tools, variables) and not refuses(question, 0, variables):
            return tools.places[_first_refused(all_tools, lambda count: refuses(question, count, variables))]
        index = _first_refused(len(messages), lambda count: refuses(messages[:count], all_tools, variables))
        return messages[index].where

    def _apply(self, messages: list[TemplateMessage], tools: list[Tool], arguments: dict[str, Any]) -> str:
        try:
            text = self.renderer.render(messages, tools or self._no_tools, arguments)
        except ApiError:
            raise
        except TemplateSyntaxError as error:
            raise ValueError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise _Refused(as_written(str(error))) from None
        return visible(text)

    def _try(self, messages: list[TemplateMessage], tools: list[Tool], /, **variables: Any) -> str:
        try:
            return self._apply(messages, tools, variables)
        except _Refused:
            return ""


def _first_refused(length: int, refuses_first: Callable[[int], bool]) -> int:
    """The index of the first item that makes a list refused, or the last index if no shorter list is refused."""
    return bisect_left(range(1, length), True, key=refuses_first)


def _reserved_names() -> set[str]:
    """As variables, these would change how the template is applied, or replace what it is given."""
    from transformers import PreTrainedTokenizerBase

    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return {*arguments, "messages", "conversations", "bos_token", "eos_token", "image_prompts"} - {"documents"}
