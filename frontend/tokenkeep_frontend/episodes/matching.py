"""Which turn a request continues.

A turn is found by the digest of its history through its reply. A harness may send the reply back changed in ways that
leave the past as it was, so a turn also has aliases: with its stop string, and with its calls' IDs alone.
"""

import secrets
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core.messages import Assistant
from ..core.sample import Branch
from ..generation.ask import Ask
from ..model.model import Model
from ..prompt.samples import SAMPLE_QUESTION
from .digests import LAST_REASONING, History, WholeReply, digest_of, tiebreakers_of
from .records import Episode, Node
from .store import Store

_MOST_REPLIES = 512  # in one query


class Match(NamedTuple):
    parent: Node | None = None
    message: int = -1
    """The index of the message that repeats the parent's reply."""
    cause: Branch | None = None
    """Why the parent is not the deepest turn that the request repeats."""
    is_rewritten: bool = False
    """That message has other names or arguments for the parent's calls."""
    appended: str = ""
    """What the harness wrote in that message after the parent's stop string."""


class _Clues(NamedTuple):
    """The digests under which a reply's turn may be found. Those that do not apply are empty."""

    whole: bytes
    by_ids: bytes = b""
    through_stop: bytes = b""
    appended: str = ""
    """The text that `through_stop` leaves out."""


class Matcher:
    def __init__(self, model: Model, ask: Ask, tools: bytes, named: int | None, agent: str | None) -> None:
        """`tools` is the tools' digest. The request may name a turn, whose key is `named`, and an agent."""
        self.history = History.of(model, ask.conversation)
        self._conversation = ask.conversation
        self._stops = tuple(filter(str.strip, ask.reading.stop))
        self._template = model.template
        self._tools = tools
        self._named = named
        self._agent = agent

    def match(self, store: Store, episode: Episode) -> Match:
        match = self._deepest(store, episode)
        if match.parent and not episode.settings.keep_reasoning:
            return self._before_dropped_reasoning(store.ancestry(episode, match.parent.key)) or match
        return match

    def _deepest(self, store: Store, episode: Episode) -> Match:
        cause = None
        for index, clues, found in self._candidates(store, episode):
            twins = _twins(clues, found)
            if self._conversation.continue_final_message and index == len(self.history.messages) - 1:
                twins = [node for node in twins if self._asks_for_the_rest(node)]
            origins = {node.origin.id: node.origin for node in twins}
            alike = {origin.id for origin in origins.values() if self._renders_alike(origin.variables)}
            fitting = [node for node in twins if node.origin.id in alike]
            if fitting:
                parent = self._likeliest(fitting, index)
                if clues.through_stop in parent.answer.with_stop:
                    return Match(parent, index, cause, appended=clues.appended)
                is_rewritten = clues.whole not in (parent.answer.digest, *parent.answer.with_stop)
                return Match(parent, index, cause, is_rewritten)
            if twins:
                cause = Branch("history_changed", 0)
        return Match(cause=cause)

    def _candidates(self, store: Store, episode: Episode) -> Iterator[tuple[int, _Clues, dict[bytes, list[Node]]]]:
        """Each reply's index, its clues and the turns that they find. The last reply is first, and usually enough."""
        messages = self.history.messages
        replies = (index for index in reversed(range(len(messages))) if isinstance(messages[index], Assistant))
        size = 1
        while batch := {index: self._clues(index) for index in islice(replies, size)}:
            digests = [digest for each in batch.values() for digest in (each.whole, each.by_ids, each.through_stop)]
            found = store.answering(episode, list(filter(None, digests)), self._tools)
            yield from ((index, clues, found) for index, clues in batch.items())
            size = min(8 * size, _MOST_REPLIES)

    def _clues(self, index: int) -> _Clues:
        whole, following = self.history.digests[index], self.history.messages[index + 1 : index + 2]
        if following and isinstance(following[0], Assistant):  # joining at each of many parts would be quadratic
            return _Clues(whole)
        reply = self.history.reply_through(index)
        if end := _end_before_appended(reply, self._stops):
            through_stop = reply._replace(text=reply.text[:end]).digest()
            return _Clues(whole, through_stop=through_stop, appended=reply.text[end:])
        return _Clues(whole, reply.digest_by_ids())

    def _asks_for_the_rest(self, node: Node) -> bool:
        """Whatever a harness added to a reply that was cut, even white space, is there to steer what follows."""
        last = self.history.messages[-1]
        reasoning = tiebreakers_of([last])[LAST_REASONING]
        same_reasoning = reasoning in (b"", node.answer.tiebreakers[LAST_REASONING])
        return same_reasoning and digest_of(last.text) in node.answer.cut_texts

    def _likeliest(self, twins: list[Node], index: int) -> Node:
        if len(twins) == 1:
            return twins[0]
        asked = tiebreakers_of(self.history.messages[: index + 1])

        def rank(node: Node) -> tuple[bool, list[bool], bool, int]:
            shared = [bool(own) and own == other for own, other in zip(node.answer.tiebreakers, asked, strict=True)]
            return node.key == self._named, shared, node.agent == self._agent, node.key

        return max(twins, key=rank)

    def _renders_alike(self, variables: dict[str, Any]) -> bool:
        """Some variables change only how the next turn opens. Others change the past, and must not be lost."""
        return variables == self._conversation.variables or self._sample_under(variables) == self._sample_now

    @cached_property
    def _sample_now(self) -> str:
        return self._sample_under(self._conversation.variables)

    def _sample_under(self, variables: dict[str, Any]) -> str:
        like = replace(self._conversation, variables=variables)
        return self._template.render_sample(like, Assistant(text="An answer."), SAMPLE_QUESTION)

    def _before_dropped_reasoning(self, ancestry: list[Node]) -> Match | None:
        """The template is tried on this very conversation, with a word in place of each reasoning that we hold."""
        indexes = {digest: index for index, digest in enumerate(self.history.digests)}
        # A prefill's reply is joined to the turn before it, which then has no message of its own.
        turns = [(node, indexes[node.answer.digest]) for node in ancestry if node.answer.digest in indexes]
        words = {index: f"thought{secrets.token_hex(8)}" for node, index in turns if node.answer.reasoned}
        if not words:
            return None
        messages = list(self.history.messages)
        for index, word in words.items():
            messages[index] = replace(messages[index], reasoning=word)
        prompt = self._template.render(replace(self._conversation, messages=tuple(messages)))
        kept = Match()
        for node, index in turns:
            if words.get(index, "") not in prompt:
                return kept._replace(cause=Branch("reasoning_dropped", index))
            kept = Match(node, index)
        return None


def _twins(clues: _Clues, found: dict[bytes, list[Node]]) -> list[Node]:
    """The turns that a reply may stand for. They are twins: their histories and replies have the same digest."""
    by_ids = found.get(clues.by_ids, [])
    as_spelled = found.get(clues.whole, [])
    # Once a turn has come back, that spelling is its alias, and any other is an edit of the past.
    if len(by_ids) == 1 and by_ids[0] not in as_spelled and not by_ids[0].is_continued:
        return by_ids
    stopped = [node for node in found.get(clues.through_stop, ()) if clues.through_stop in node.answer.with_stop]
    return as_spelled or stopped


def _end_before_appended(reply: WholeReply, stops: tuple[str, ...]) -> int | None:
    """Where the reply's stop string ends, if another follows: a harness stops the model at words that it writes itself.

    smolagents stops at `</code>` and at `Calling tools:`, and then appends both, with its own account of the call.
    """
    text = reply.text
    places = [(text.index(stop) + len(stop), stop) for stop in stops if stop in text]
    if reply.calls or not places:
        return None
    end, stop = min(places)
    has_answer = bool(text[: end - len(stop)].strip())  # else it stopped in its reasoning
    return end if has_answer and text[end:].lstrip().startswith(tuple(map(str.lstrip, stops))) else None
