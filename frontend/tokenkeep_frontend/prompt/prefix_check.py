"""Checks whether the tokens that a client gave for a conversation's past plainly belong to another conversation.

The tokens replace the messages, so a message that they lack would vanish silently. Rendering again would not give the
same tokens, so this looks only for text that no template or harness changes.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

from tokenkeep.events import Notice

from ..core.messages import Assistant, Message, System, ToolCall, calls_of
from .escaping import as_written
from .extending import Extended
from .reshaping.linking import in_order_of_calls
from .template import Template

_WORDS = re.compile(r"[A-Za-z0-9]+(?: [A-Za-z0-9]+){0,30}")
_SEARCHED = 2000  # characters of a message
_ANSWERS_END = 40
_MANY_CHANGED = 20  # stop searching for a role's whole texts after this many misses, as each scans the whole prompt


def check_prefix(
    template: Template, prefix: Sequence[int], messages: Sequence[Message], extended: Extended
) -> Notice | None:
    """`messages` are those that `prefix` stands for."""
    index = _first_missing(template, prefix, messages, extended)
    if index is None and not extended.lacks_turns:
        return None
    what = "some turns" if index is None else messages[index].where
    problem = f"the given tokens lack {what}, which the model therefore did not see"
    return Notice("prefix_mismatch", f"{problem}: are they of an earlier turn, or of another conversation?")


def _first_missing(
    template: Template, prefix: Sequence[int], messages: Sequence[Message], extended: Extended
) -> int | None:
    vocabulary = template.encoder.vocabulary
    rendered, given = _Search(as_written(extended.rendered)), _Search(vocabulary.join(prefix).decode(errors="replace"))
    added = _Search(vocabulary.join(extended.ids[len(prefix) :]).decode(errors="replace"))

    @cache
    def shown() -> _Search:
        """The prefix without special tokens, which is how an answer was delivered. It is seldom needed."""
        ordinary = (token for token in prefix if token not in vocabulary.special)
        return _Search(vocabulary.join(ordinary).decode(errors="replace"))

    changed: Counter[str] = Counter()

    def sign_of(text: str, role: str) -> str:
        """What to search for: the whole text, its longest run of words, or nothing, as far as the template keeps it."""
        if changed[role] < _MANY_CHANGED and rendered.finds(text, role):
            return text
        changed[role] += 1
        words = _longest_words(text)
        return words if rendered.finds(words, role) else ""

    def has(message: Message) -> bool:
        role = message.role
        if calls := calls_of(message):  # its text may have stood on both sides of a call
            return all(given.finds(_words_of(call), role) for call in calls if rendered.finds(call.name, role))
        text = message.text.strip()
        if isinstance(message, Assistant):
            if parts := template.split(text):  # templates cut reasoning out
                text = parts.answer.strip()
            return given.finds(text[-_ANSWERS_END:], role) or shown().finds(text[-_ANSWERS_END:], role)
        sign = sign_of(text, role)
        # Some templates move the system's message to the last turn.
        return given.finds(sign, role) or (isinstance(message, System) and added.finds(sign, role))

    return next((index for index in in_order_of_calls(messages) if not has(messages[index])), None)


class _Search:
    """Finds texts in a prompt. Agents repeat themselves, so each search for the same text needs a new occurrence."""

    def __init__(self, text: str) -> None:
        self._text = _normal(text)
        self._found: set[tuple[str, int]] = set()
        self._places: Counter[str] = Counter()
        """Where each role's latest text ended. The role's next text is usually close by."""

    def finds(self, wanted: str, role: str) -> bool:
        wanted = _normal(wanted)
        if not wanted:
            return True
        for start in self._places[role], 0:
            at = self._text.find(wanted, start)
            while (wanted, at) in self._found:
                at = self._text.find(wanted, at + len(wanted))
            if at >= 0:
                self._found.add((wanted, at))
                self._places[role] = at + len(wanted)
                return True
        return False


def _words_of(call: ToolCall) -> str:
    """The longest run of words in the call's string arguments. A harness may change how their JSON is spelled."""
    values = call.parsed_arguments() or {}
    return max((_longest_words(value) for value in values.values() if isinstance(value, str)), key=len, default="")


def _longest_words(text: str) -> str:
    return max(_WORDS.findall(_normal(text[:_SEARCHED])), key=len, default="")


def _normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text)  # as some tokenizers do
