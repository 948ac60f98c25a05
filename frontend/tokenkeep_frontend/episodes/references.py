"""What a request names and does not send: an earlier response, or parts of earlier replies."""

from itertools import groupby

from msgspec.structs import replace

from ..core.cache import Cache
from ..core.conversation import Conversation
from ..core.messages import Assistant, Message, Reference, as_one_turn
from ..errors import ApiError, bad_request
from .records import Episode, StoredReply
from .store import Store

_Parts = dict[tuple[str, int], Assistant]
"""The parts of one reply, by their kinds and indexes."""


def with_previous_turn(store: Store, episode: Episode | None, conversation: Conversation) -> tuple[Conversation, int]:
    """The conversation with the history of its `previous_turn` put in, and that turn's key.

    The earlier turn's `instructions` are left out, since a later response does not inherit them.
    """
    assert conversation.previous_turn is not None
    turns = store.replies_to(episode, conversation.previous_turn) if episode else []
    if not episode or not turns:
        problem = "previous_turn: this episode has no such response"
        raise ApiError(400, "previous_response_not_found", problem, "previous_turn")
    earlier = store.messages_through(episode, turns[0].key)[int(turns[0].origin.has_instructions) :]
    own, instructions = conversation.messages, int(conversation.has_instructions)
    messages = *own[:instructions], *earlier, *own[instructions:]
    return replace(conversation, messages=messages, previous_turn=None), turns[0].key


def with_parts_referred_to(
    store: Store, episode: Episode | None, cache: Cache, conversation: Conversation
) -> Conversation:
    """The same conversation as if the client had sent each part itself."""
    request_ids = {message.request_id for message in conversation.messages if isinstance(message, Reference)}
    replies = _replies(store, episode, cache, list(request_ids)) if episode else {}
    seen: set[tuple[str, tuple[str, int]]] = set()

    def part_for(message: Message) -> Assistant:
        if isinstance(message, Assistant):
            return message
        assert isinstance(message, Reference)
        part = replies.get(message.request_id, {}).get(message.part)
        if part is None:
            raise bad_request(f"{message.where}.id", "no reply of this episode has an item with this ID")
        if (message.request_id, message.part) in seen:  # a short body could make a history of any length
            raise bad_request(f"{message.where}.id", "an earlier item refers to this ID already")
        seen.add((message.request_id, message.part))
        return replace(part, where=message.where)

    messages: list[Message] = []
    for role, run in groupby(conversation.messages, lambda message: message.role):
        if role == Assistant.role:
            messages.append(as_one_turn(list(map(part_for, run))))
        else:
            messages += run
    return replace(conversation, messages=tuple(messages), has_references=False)


def _replies(store: Store, episode: Episode, cache: Cache, request_ids: list[str]) -> dict[str, _Parts]:
    """Every request refers to all the earlier replies again, so each is read from the store once."""
    cached = cache.get_all((Reference, episode.key, each) for each in request_ids)
    replies = {request_id: parts for request_id, parts in zip(request_ids, cached, strict=True) if parts}
    if missing := set(request_ids) - replies.keys():
        for request_id, reply in store.first_replies(episode, missing).items():
            parts = replies[request_id] = _parts_of(reply)
            cache.put((Reference, episode.key, request_id), parts, sum(part.size() for part in parts.values()))
    return replies


def _parts_of(reply: StoredReply) -> _Parts:
    parts: _Parts = {}
    calls, taken = iter(reply.message.calls), {"content": 0, "reasoning": 0, "call": 0}
    for index, (kind, length) in enumerate(reply.parts):
        text = slice(taken[kind], taken[kind] + length)
        taken[kind] += length
        if kind == "call":
            parts[kind, index] = Assistant(calls=(next(calls),))
        elif kind == "reasoning":
            parts[kind, index] = Assistant(reasoning=reply.message.reasoning[text])
        else:
            parts[kind, index] = Assistant(text=reply.message.text[text])
    return parts
