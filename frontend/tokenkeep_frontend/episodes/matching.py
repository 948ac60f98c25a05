"""Which turn a request continues."""

import secrets
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core.conversation import Conversation
from ..core.messages import Assistant
from ..core.sample import Branch
from ..model.model import Model
from ..prompt.samples import SAMPLE_QUESTION
from .digests import LAST_REASONING, History, digest_of, tiebreakers_of
from .records import Episode, Node
from .store import Store

_MOST_DIGESTS = 512  # in one query


class Match(NamedTuple):
    parent: Node | None = None
    message: int = -1
    """The index of the one that repeats the parent's reply."""
    cause: Branch | None = None
    """Why it is not the deepest turn that the request repeats."""


class Matcher:
    def __init__(self, model: Model, conversation: Conversation, named: int | None) -> None:
        """`named` is the key of a turn that the request names."""
        self.history = History.of(model, conversation)
        self.tools = digest_of(conversation.tools.definitions)
        self._template = model.template
        self._named = named
        self._conversation = conversation

    def match(self, store: Store, episode: Episode) -> Match:
        match = self._deepest(store, episode)
        if match.parent and not episode.settings.keep_reasoning:
            return self._before_dropped_reasoning(store.ancestry(episode, match.parent.key)) or match
        return match

    def _deepest(self, store: Store, episode: Episode) -> Match:
        cause = None
        for index, found in self._candidates(store, episode):
            twins = found
            if self._conversation.continue_final_message and index == len(self.history.messages) - 1:
                twins = [node for node in twins if self._asks_for_the_rest(node)]
            origins = {node.origin.id: node.origin for node in twins}
            alike = {origin.id for origin in origins.values() if self._renders_alike(origin.variables)}
            fitting = [node for node in twins if node.origin.id in alike]
            if fitting:
                return Match(self._likeliest(fitting, index), index, cause)
            if twins:
                cause = Branch("history_changed", 0)
        return Match(cause=cause)

    def _candidates(self, store: Store, episode: Episode) -> Iterator[tuple[int, list[Node]]]:
        """From the last reply back, its index and the turns that it repeats. Most requests need only the last."""
        messages, digests = self.history.messages, self.history.digests
        replies = (index for index in reversed(range(len(messages))) if isinstance(messages[index], Assistant))
        size = 1
        while batch := list(islice(replies, size)):
            found: dict[bytes, list[Node]] = {}
            for node in store.answering(episode, [digests[index] for index in batch], self.tools):
                found.setdefault(node.answer.digest, []).append(node)
            yield from ((index, found.get(digests[index], [])) for index in batch)
            size = min(8 * size, _MOST_DIGESTS)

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

        def rank(node: Node) -> tuple[bool, list[bool], int]:
            shared = [bool(own) and own == other for own, other in zip(node.answer.tiebreakers, asked, strict=True)]
            return node.key == self._named, shared, node.key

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
