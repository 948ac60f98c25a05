"""Which turn a request continues."""

import secrets
from functools import cached_property
from typing import Any, NamedTuple

from ..core.conversation import Conversation
from ..core.messages import Message
from ..model.model import Model
from ..prompt.samples import SAMPLE_QUESTION, SAMPLE_TOOL
from .digests import LAST_REASONING, History, digest_of, signs_of, with_reasoning_apart
from .images import with_image_digests
from .records import Branch, Node
from .tree import Tree

_SAMPLE = [SAMPLE_QUESTION, {"role": "assistant", "content": "An answer."}, SAMPLE_QUESTION]


class Match(NamedTuple):
    parent: Node | None = None
    message: int = -1
    """The index of the one that repeats the parent's reply."""
    cause: Branch | None = None
    """Why it is not the deepest turn that the request repeats."""


class Matcher:
    def __init__(self, model: Model, conversation: Conversation, named: int | None) -> None:
        self.messages = [with_reasoning_apart(message, model) for message in with_image_digests(conversation)]
        self.tools = digest_of(conversation.tools)
        self._history = History()
        self.history = list(map(self._history.add, self.messages))
        self._model = model
        self._named = named
        self._conversation = conversation

    def digest_with(self, reply: Message) -> bytes:
        return self._history.copy().add(reply)

    def match(self, tree: Tree) -> Match:
        match = self._deepest(tree)
        if match.parent and not tree.episode.settings.keep_reasoning:
            return self._before_dropped_reasoning(tree.lineage(match.parent.key)) or match
        return match

    def _deepest(self, tree: Tree) -> Match:
        cause = None
        replies = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"][::-1]
        candidates = tree.answering([self.history[index] for index in replies], self.tools)
        for index, found in zip(replies, candidates, strict=True):
            twins = found
            if self._conversation.continue_final_message and index == len(self.messages) - 1:
                twins = [node for node in twins if self._asks_for_the_rest(node)]
            origins = {node.origin.id: node.origin for node in twins}
            alike = {origin.id for origin in origins.values() if self._renders_alike(origin.variables)}
            fitting = [node for node in twins if node.origin.id in alike]
            if fitting:
                return Match(self._likeliest(fitting, index), index, cause)
            if twins:
                cause = Branch("history_changed", 0)
        return Match(cause=cause)

    def _asks_for_the_rest(self, node: Node) -> bool:
        """Whatever a harness added to a reply that was cut, even white space, is there to steer what follows."""
        last = self.messages[-1]
        reasoning = signs_of([last])[LAST_REASONING]
        same_reasoning = reasoning in (b"", node.answer.signs[LAST_REASONING])
        return same_reasoning and digest_of(last["content"]) in node.answer.cut_texts

    def _likeliest(self, twins: list[Node], index: int) -> Node:
        if len(twins) == 1:
            return twins[0]
        signs = signs_of(self.messages[: index + 1])

        def rank(node: Node) -> tuple[bool, list[bool], int]:
            shared = [bool(own) and own == sign for own, sign in zip(node.answer.signs, signs, strict=True)]
            return node.key == self._named, shared, node.key

        return max(twins, key=rank)

    def _renders_alike(self, variables: dict[str, Any]) -> bool:
        """Some variables change only how the next turn opens. Others change the past, and must not be lost."""
        return variables == self._conversation.variables or self._sample_under(variables) == self._sample_now

    @cached_property
    def _sample_now(self) -> str:
        return self._sample_under(self._conversation.variables)

    def _sample_under(self, variables: dict[str, Any]) -> str:
        tools = [SAMPLE_TOOL] if self._conversation.tools else []
        return self._model.template.render(_SAMPLE, tools, variables, add_generation_prompt=False)

    def _before_dropped_reasoning(self, lineage: list[Node]) -> Match | None:
        """The template is tried on this very conversation, with a word in place of each reasoning that we hold."""
        indexes = {digest: index for index, digest in enumerate(self.history)}
        # A prefill's reply is joined to the turn before it, which then has no message of its own.
        turns = [(node, indexes[node.answer.digest]) for node in lineage if node.answer.digest in indexes]
        words = {index: f"thought{secrets.token_hex(8)}" for node, index in turns if node.answer.reasoned}
        if not words:
            return None
        messages = [_reasoning(message, words.get(index)) for index, message in enumerate(self.messages)]
        prompt = self._model.template.render_for(self._conversation, messages)
        kept = Match()
        for node, index in turns:
            if words.get(index, "") not in prompt:
                return kept._replace(cause=Branch("reasoning_dropped", index))
            kept = Match(node, index)
        return None


def _reasoning(message: Message, text: str | None) -> Message:
    return message | {"reasoning_content": text} if text else message
