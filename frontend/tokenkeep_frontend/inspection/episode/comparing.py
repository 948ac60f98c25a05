"""Which stored conversation a branch is best compared with.

A turn that starts a branch has earlier *siblings*: turns with the same parent, or like itself with none. It is
compared with the sibling that has the most of its messages, and with the turns that had followed that one by then.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from .reading import StoredMessage
from .turns import Turn


@dataclass
class Comparison:
    sent: Turn
    stored: Turn
    same_messages: int
    """How many of the messages that `sent` adds to its parent's are the same in both."""
    differs_at: int
    """The index of the next message in the request of `stored`. Its reply counts as the last."""
    latest_child: dict[Turn, Turn]

    def stored_turns(self) -> Iterator[Turn]:
        turn: Turn | None = self.stored
        while turn:
            yield turn
            turn = self.latest_child.get(turn)

    def stored_messages(self) -> Iterator[StoredMessage]:
        """The stored messages from the first that differs on, as the harness had sent them."""
        start = self.differs_at
        for turn in self.stored_turns():
            messages = turn.request.messages
            yield from (messages[index] for index in range(start, len(messages)))
            child = self.latest_child.get(turn)
            if start <= len(messages) and not (child and child.position.spelling):
                yield turn.reply
            start = 0

    def sent_messages(self) -> list[StoredMessage]:
        """The new request's messages from the first that differs on."""
        return self.sent.request.messages[self.sent.first_added + self.same_messages :]


class Past:
    """The turns so far, which are added in the order that they began. A comparison holds until the next is added."""

    def __init__(self) -> None:
        self._last: Turn | None = None
        self._latest_child: dict[Turn, Turn] = {}
        self._roots: dict[Turn, Turn] = {}
        self._latest: dict[Hashable, tuple[Turn, int]] = {}
        """For each of `_traits`, the latest turn that has it, and the index of that turn's next message."""

    def add(self, turn: Turn) -> None:
        if turn.parent:
            self._latest_child[turn.parent] = turn
        self._roots[turn] = self._roots[turn.parent] if turn.parent else turn
        if not self._is_another_choice(turn):
            self._latest |= {trait: (turn, turn.first_added + same) for trait, same in _traits(turn)}
        through_reply = len(turn.request.messages) + 1
        self._latest[turn.parent, turn.position.tools, turn.reply_digest] = turn, through_reply
        self._latest[turn.parent, turn.reply_digest] = turn, through_reply
        self._last = turn

    def compare(self, turn: Turn) -> Comparison:
        """Finds what to compare this turn with. It must be one that starts a branch."""
        assert self._last
        if self._is_another_choice(turn):
            return Comparison(turn, self._last, len(turn.position.history), len(turn.request.messages), {})
        for trait, same in reversed(list(_traits(turn))):
            if trait in self._latest:
                stored, differs_at = self._latest[trait]
                return Comparison(turn, stored, same, differs_at, self._latest_child)
        # No sibling has its tools or its first message. The conversation that was going on is what it left.
        return Comparison(turn, self._roots[self._last], 0, 0, self._latest_child)

    def _is_another_choice(self, turn: Turn) -> bool:
        return self._last is not None and turn.request is self._last.request


def _traits(turn: Turn) -> Iterator[tuple[Hashable, int]]:
    """What a sibling can have in common with a turn, from the least to the most, and how many messages that makes."""
    parent, position = turn.parent, turn.position
    for count, digest in enumerate(position.history, 1):
        yield (parent, digest), count
    yield (parent, position.tools), 0
    yield (parent, position.tools, position.agent), 0
    for count, digest in enumerate(position.history, 1):
        yield (parent, position.tools, digest), count
    yield (parent, position.tools, position.asked, "whole request"), len(position.history)
