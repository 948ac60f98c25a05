"""A conversation's prompt, made from its last turn's. The IDs are to be those of rendering and encoding it whole.

Encoding: a tokenizer starts afresh at each marker. So the earlier IDs hold up to the last marker that both texts
share, whatever the template does.

Rendering: most templates render a new round of calls and results in the same way whether or not the older rounds
are there. So a *window* of the conversation is rendered, which lacks most of those, and what the new round does to the
window's text is done to the whole text. These are rendered whole all the same:

- A user's message, after which templates drop reasoning and move their tools.
- A round that changes the window's text before its last round, as a new date does.
- A conversation whose window does not end as the whole text does, as when the template numbers its calls.
- Every conversation, if some round of a sample at load could not be spliced, or came out wrong.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.json import encode
from msgspec.structs import replace

from ..core.cache import Cache
from ..core.conversation import NO_TOOLS, Conversation, Tools
from ..core.messages import Assistant, Message, System, ToolCall, ToolResult, calls_of
from ..core.packed import Packed
from .reshaping.linking import has_own_form
from .rounds import MANY_ROUNDS, rounds_in, without
from .samples import SAMPLE_NAME, SAMPLE_QUESTION, SAMPLE_TOOLS
from .template import Template

_KEPT_ROUNDS = 3  # a new window starts with this many rounds, and grows until it has `MANY_ROUNDS`
_LONG_SAMPLE_ROUNDS = 100
_WORTH_KEEPING = 2048  # bytes of text

_Round = tuple[Message, ...]


class _Window(NamedTuple):
    messages: tuple[Message, ...]
    text: bytes
    last_round: int
    """How many bytes at the end of `text` the last round wrote. The whole prompt is known to end in the same bytes."""


class _Prompt(NamedTuple):
    text: bytes
    """In UTF-8, since one emoji would give a `str` four bytes for each character."""
    window: _Window | None = None
    ids: "Packed | None" = None


class Incremental:
    def __init__(self, template: Template, cache: Cache) -> None:
        self._template = template
        self._encoder = template.encoder
        self._cache = cache
        may_splice = cache.capacity > 0 and template.renderer.renders_messages_apart
        self._uses_windows = may_splice and self._is_right_on_samples()

    def ids(self, conversation: Conversation, most: int | None) -> Packed:
        """The prompt's IDs. They are shared with the cache, so the caller must not change them."""
        ids = self._prompt(conversation, most, with_ids=True).ids
        assert ids is not None
        return ids

    def text(self, conversation: Conversation) -> str:
        return self._prompt(conversation, None, with_ids=False).text.decode()

    def _prompt(self, conversation: Conversation, most: int | None, *, with_ids: bool) -> _Prompt:
        tools, variables = conversation.tools.json, encode(conversation.variables)
        topic = tools, variables, conversation.add_generation_prompt, conversation.continue_final_message, with_ids
        earlier = self._cache.take_earlier(topic, conversation.messages)
        last, count = (earlier.value, earlier.messages) if earlier else (_Prompt(b""), 0)
        prompt = self._render(conversation, last, count)
        if with_ids:
            prompt = prompt._replace(ids=self._encode(prompt.text, last, most))
        if len(prompt.text) >= _WORTH_KEEPING:
            size = len(tools) + len(variables) + len(prompt.text) + 4 * len(prompt.ids or ())
            size += len(prompt.window.text) if prompt.window else 0
            self._cache.put_latest(topic, conversation.messages, earlier, prompt, size)
        return prompt

    def _render(self, conversation: Conversation, last: _Prompt, count: int) -> _Prompt:
        """`last` is the prompt of the first `count` messages."""
        grown = None
        if last.window and self._are_plain_rounds(conversation.messages, count):
            grown = replace(conversation, messages=last.window.messages + conversation.messages[count:])
        # Make the new window first, so that if the date changes between the two renderings, the next turn notices.
        smaller = self._new_window(grown or conversation) if self._uses_windows else None
        prompt = self._spliced(grown, last) if grown else None
        if prompt is None:
            text = self._template.render_plainly(conversation)
            if text is None:
                return _Prompt(self._template.render_defensively(conversation).encode())
            prompt = _Prompt(text.encode())
        if smaller and prompt.text.endswith(smaller.text[-smaller.last_round :]):
            return _Prompt(prompt.text, smaller)
        return prompt

    def _spliced(self, grown: Conversation, last: _Prompt) -> _Prompt | None:
        """`grown` has the last prompt's window and the new rounds."""
        assert last.window
        window = self._window(grown, last.window.text)
        if window is None:
            return None
        shared = len(window.text) - window.last_round
        taken_back = len(last.window.text) - shared
        if taken_back > last.window.last_round:
            return None
        return _Prompt(last.text[: len(last.text) - taken_back] + window.text[shared:], window)

    def _new_window(self, conversation: Conversation) -> _Window | None:
        """A window without the older rounds, if the conversation has many rounds and ends in one."""
        messages = conversation.messages
        rounds = rounds_in(messages) if len(messages) > 2 * MANY_ROUNDS else []
        if len(rounds) < MANY_ROUNDS or rounds[-1].stop < len(messages):
            return None
        kept = without(rounds[:-_KEPT_ROUNDS], messages)
        before = self._template.render_plainly(replace(conversation, messages=kept[: -len(rounds[-1])]))
        return None if before is None else self._window(replace(conversation, messages=kept), before.encode())

    def _window(self, conversation: Conversation, before: bytes) -> _Window | None:
        """Render a window. `before` is the window's text without its last round."""
        rendered = self._template.render_plainly(conversation)
        if rendered is None:
            return None
        text = rendered.encode()
        last_round = len(text) - _shared_length(before, text)
        return _Window(conversation.messages, text, last_round) if last_round else None

    def _are_plain_rounds(self, messages: tuple[Message, ...], count: int) -> bool:
        """Whether the messages from `count` on are all rounds, with no ID that depends on a call outside the window."""
        new, needs, format = messages[count:], self._template.needs, self._template.format
        if not new or sum(map(len, rounds_in(new))) < len(new):
            return False
        if not needs.shows_ids:
            return True
        used = {call.id for message in messages[:count] if isinstance(message, Assistant) for call in message.calls}
        calls = (call for message in new for call in calls_of(message))
        return all(call.id not in used and has_own_form(call.id, call.name, needs, format) for call in calls)

    def _encode(self, text: bytes, last: _Prompt, most: int | None) -> Packed:
        encoder = self._encoder
        if last.ids and not encoder.cuts_text_of(len(text)):
            start = encoder.last_marker(text, _shared_length(last.text, text))
            if start > len(last.text) // 2:  # or encoding both ends would cost more than it saves
                old_end = encoder.encode_packed(last.text[start:].decode())
                new_end = encoder.encode_packed(text[start:].decode(), most=most)
                starts_afresh = old_end[0] == new_end[0] and old_end[0] in encoder.vocabulary.added
                if starts_afresh and last.ids[-len(old_end) :] == old_end:
                    return last.ids[: -len(old_end)] + new_end
        return encoder.encode_packed(text.decode(), most=most)

    def _is_right_on_samples(self) -> bool:
        """Test splicing on samples: add each kind of round after all kinds, both within the window and beyond it."""
        kinds = list(product((False, True), (False, True), (1, 2)))
        varied = [self._sample_round(number, *kind) for number, kind in enumerate(kinds * 2)]
        plain = [self._sample_round(number, *kinds[0]) for number in range(len(varied), _LONG_SAMPLE_ROUNDS)]
        earlier, later = varied[: len(kinds)], varied[len(kinds) :]
        settings = (SAMPLE_TOOLS, True), (SAMPLE_TOOLS, False), (NO_TOOLS, True)
        for rounds, (tools, thinking) in product((earlier, earlier + plain[:_KEPT_ROUNDS]), settings):
            if not self._splices(rounds, later, tools, thinking):
                return False
        # Some templates change when a conversation is long.
        return self._splices(earlier, [sum(plain, ())], SAMPLE_TOOLS, True)

    def _splices(self, rounds: list[_Round], additions: list[_Round], tools: Tools, thinking: bool) -> bool:
        messages = sum(rounds, (System(text="Sample instructions."), SAMPLE_QUESTION))
        sample = Conversation(messages=messages, tools=tools, variables={"enable_thinking": thinking})
        text, window = self._template.render_plainly(sample), self._new_window(sample)
        if not text or not window:
            return False
        for new in additions:
            spliced = self._spliced(replace(sample, messages=window.messages + new), _Prompt(text.encode(), window))
            whole = self._template.render_plainly(replace(sample, messages=messages + new))
            if not spliced or spliced.text.decode() != whole:
                return False
        return True

    def _sample_round(self, number: int, has_reasoning: bool, has_text: bool, count: int) -> _Round:
        ids = [self._template.format.call_id(SAMPLE_NAME, 2 * number + n, f"{number} {n}") for n in range(count)]
        turn = Assistant(
            reasoning=f"Thought {number}." * has_reasoning,
            text=f"Words {number}." * has_text,
            calls=tuple(ToolCall(each, SAMPLE_NAME, f'{{"count": {number}}}') for each in ids),
        )
        return turn, *(ToolResult(text=f"Result {number}.", call_id=each) for each in ids)


def _shared_length(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, length) != np.frombuffer(other, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length
