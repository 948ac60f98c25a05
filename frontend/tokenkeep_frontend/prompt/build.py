"""The one way from a conversation to prompt IDs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tokenkeep.events import Notice

from ..core.cache import Cache
from ..core.conversation import Conversation
from ..core.messages import Assistant, ImageSpan, Reference
from ..core.packed import Packed, pack
from ..errors import TooLong, bad_request
from .extending import extend
from .images import Vision
from .incremental import Incremental
from .prefix_check import check_prefix
from .template import Template


class BuiltPrompt(NamedTuple):
    packed: Packed
    warnings: list[Notice]
    images: tuple[ImageSpan, ...] = ()

    @property
    def ids(self) -> list[int]:
        return self.packed.tolist()


class PromptBuilder:
    def __init__(self, template: Template, vision: Vision, vocab_size: int, cache: Cache) -> None:
        self._template = template
        self._vision = vision
        self._vocab_size = vocab_size
        self._incremental = Incremental(template, cache)

    def build(self, conversation: Conversation, most: int | None = None) -> BuiltPrompt:
        """A conversation that is plainly more than `most` tokens is refused before all the work is done."""
        _check(conversation, most)
        prefix, has_images = conversation.prefix, bool(conversation.images)
        if prefix and prefix.from_client:
            self.check_ids(prefix.where, prefix.ids)
            if not has_images:
                self._vision.refuse_lost_images(prefix.ids, prefix.where)
        if has_images:
            shown, images = self._vision.as_text(conversation, self._incremental.text)
            built = self._build(conversation, shown, most)
            ids, spans = self._vision.expand(conversation, images, built.packed)
        else:
            built = self._build(conversation, conversation, most)
            ids, spans = built.packed, ()
        return BuiltPrompt(ids, built.warnings + self._template.unfollowed_hints(conversation), spans)

    def check_ids(self, param: str, ids: Iterable[Any]) -> None:
        """A single ID beyond the vocabulary kills SGLang."""
        for token in ids:
            if type(token) is not int or not 0 <= token < self._vocab_size:
                raise bad_request(param, f"{token!r:.40} is not a token ID of this model, which has {self._vocab_size}")

    def _build(self, given: Conversation, shown: Conversation, most: int | None) -> BuiltPrompt:
        """`shown` has text in place of images."""
        prefix, last = given.prefix, len(given.messages) - 1
        if prefix is None:
            return BuiltPrompt(self._incremental.ids(shown, most), [])
        if prefix.message is None or (given.continue_final_message and prefix.message == last):
            return BuiltPrompt(pack(prefix.ids), [])
        extended, mismatch = extend(self._template, shown, prefix, most), None
        if prefix.from_client:
            mismatch = check_prefix(self._template, prefix.ids, given.messages[: prefix.message + 1], extended)
        return BuiltPrompt(extended.ids, [mismatch] if mismatch else [])


def _check(conversation: Conversation, most: int | None) -> None:
    if conversation.previous_turn is not None:
        raise bad_request("previous_turn", "only an episode keeps state: send the whole conversation as input")
    if conversation.has_references:
        where = next(message.where for message in conversation.messages if isinstance(message, Reference))
        raise bad_request(f"{where}.type", "only an episode keeps items: send the item itself, as under store: false")
    if conversation.is_given_whole:
        return
    messages = conversation.messages
    if most is not None and len(messages) > most:
        raise TooLong(len(messages), most)  # each has at least one token
    if conversation.continue_final_message:
        if not isinstance(messages[-1], Assistant):
            raise bad_request("continue_final_message", "the final message must be the assistant's")
        if messages[-1].calls:
            raise bad_request("continue_final_message", "a message with tool calls cannot be continued")
