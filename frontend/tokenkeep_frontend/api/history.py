"""A body's lists of messages and of tools. Each item is known by the hash of its bytes, and so is read only once."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count, repeat
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec import Raw
from msgspec.structs import replace

from ..core.cache import NO_CACHE, OBJECTS_PER_JSON_BYTE, Cache
from ..core.conversation import Prefix
from ..core.messages import Assistant, Message, as_one_turn, without_nulls
from ..errors import bad_request
from .body import Fields, check_depth, decode, list_in, objects_in
from .hints import Hint
from .resent import SEED, Resent
from .toolset import Toolset

TOKEN_KEYS = ("prompt_token_ids", "generation_token_ids")
"""The keys under which an assistant's message may carry the exact tokens of its turn."""

_split_array = msgspec.json.Decoder(list[Raw]).decode


class Body(NamedTuple):
    fields: Fields
    """The request's fields, without nulls. The history and the tools may still be `Raw`."""
    headers: Mapping[bytes, bytes] = {}
    cache: Cache = NO_CACHE
    resent: Resent | None = None


class Item(msgspec.Struct, frozen=True, gc=False):
    """The result of reading one item of a request's history."""

    messages: tuple[Message, ...] = ()
    tokens: Fields = {}
    """The item's fields that are among `TOKEN_KEYS`."""
    tools: list[tuple[Fields, str]] = []
    """The tools that the item offers, each with its path in the body."""
    tool_references: dict[int, list[str]] = {}
    """The names of the tools that its results refer to, by the index of their message."""
    effort: Hint | None = None
    """The reasoning effort that the item sets for the turns after it."""
    size: int = 0
    """The item's size in memory, in bytes. It is set only for an item that is cached."""


class History(NamedTuple):
    messages: tuple[Message, ...]
    tokens: dict[int, Fields]
    """The `TOKEN_KEYS` fields of the messages that have them, by message index."""
    tools: list[tuple[Fields, str]]
    tool_references: dict[int, list[str]] = {}
    effort: Hint | None = None

    def prefix(self, given: list[int], *, continued: bool) -> Prefix | None:
        """The exact tokens through the last assistant's turn for which the client sent any.

        They are `given`, from `required_prefix_token_ids`, or else come from that message's `TOKEN_KEYS`.
        """
        whole = self.messages[:-1] if continued else self.messages
        if given:
            turns = [index for index, message in enumerate(whole) if isinstance(message, Assistant)]
            if not turns:
                raise bad_request("required_prefix_token_ids", "there is no turn of the assistant's for these to end")
            return Prefix(given, turns[-1], "required_prefix_token_ids")
        turn = max((index for index in self.tokens if index < len(whole)), default=None)
        if turn is None:
            return None
        ids, where = [], self.messages[turn].where
        for key in TOKEN_KEYS:
            if not isinstance(self.tokens[turn].get(key), list):
                raise bad_request(f"{where}.{key}", "expected a list of token IDs")
            ids += self.tokens[turn][key]
        return Prefix(ids, turn, where)


def tokens_in(fields: Fields) -> Fields:
    return {key: fields[key] for key in TOKEN_KEYS if key in fields}


def read_history(
    body: Body, name: str, read: Callable[[Fields, str], Item], first: Item | None = None, *, joins_turns: bool = False
) -> History:
    """Read the list under `name`. `read` takes each item and its path in the body.

    With `joins_turns`, consecutive messages from the assistant are merged into one.
    """
    items = _read_items(body, name, read)
    if first:
        items.insert(0, first)
    messages: list[Message] = []
    tokens, tools, references, effort = {}, [], dict[int, list[str]](), None
    for item in _with_turns_joined(items) if joins_turns else items:
        if item.tool_references:
            references |= {len(messages) + index: names for index, names in item.tool_references.items()}
        effort = item.effort or effort
        messages += item.messages
        if item.tokens and any(item.tokens.values()):
            tokens[len(messages) - 1] = item.tokens
        if item.tools:
            tools += item.tools
    return History(tuple(messages), tokens, tools, references, effort)


def read_tools(
    body: Body, add: Callable[[Toolset, Fields, str], None], more: list[tuple[Fields, str]], *, defers: bool = True
) -> Toolset:
    """Read the request's tools, and then `more`, the tools that items of the history offer.

    `add` takes each tool and its path. `defers` is for a dialect whose tool results can refer to deferred tools.
    """
    given = body.fields.get("tools", [])

    def read() -> Toolset:
        tools = decode(given, where="tools") if isinstance(given, Raw) else given
        check_depth("tools", tools, within=1)
        toolset = Toolset(msgspec.json.encode(tools))
        for tool, where in *objects_in({"tools": tools}, "tools"), *more:
            add(toolset, tool, where)
        if defers:
            toolset.defer()
        return toolset

    if not isinstance(given, Raw):
        return read()
    others = msgspec.json.encode(more)
    key = add, xxhash.xxh3_128_digest(given, SEED), others
    return body.cache.get_or_make(key, read, lambda _: OBJECTS_PER_JSON_BYTE * (len(given) + len(others)))


def _read_items(body: Body, name: str, read: Callable[[Fields, str], Item]) -> list[Item]:
    given = body.fields.get(name)
    if not isinstance(given, Raw):
        return [_read(read, each, f"{name}[{index}]") for index, each in enumerate(list_in(body.fields, name))]
    raws = decode(given, where=name, decoder=_split_array)
    known = body.resent.take_known(raws) if body.resent else []
    keys = list(zip(repeat(read.__module__), count(len(known)), map(xxhash.xxh3_128_digest, raws, repeat(SEED))))
    items = body.cache.get_all(keys)
    for index in [index for index, item in enumerate(items) if item is None]:
        where = f"{name}[{len(known) + index}]"
        item = _read(read, decode(raws[index], where=where), where)
        keeps_json = item.tokens or item.tool_references or not item.messages
        size = OBJECTS_PER_JSON_BYTE * len(raws[index]) if keeps_json else 0
        item = items[index] = replace(item, size=size + sum(message.size() for message in item.messages))
        body.cache.put(keys[index], item, item.size)
    if body.resent:
        body.resent.remember(given, raws, items)
    return known + items


def _read(read: Callable[[Fields, str], Item], item: Any, where: str) -> Item:
    if not isinstance(item, dict):
        raise bad_request(where, "expected an object")
    return read(without_nulls(item), where)


def _with_turns_joined(items: list[Item]) -> Iterator[Item]:
    turn: list[Item] = []
    for item in items:
        if item.messages and isinstance(item.messages[0], Assistant):
            turn.append(item)
            continue
        if turn and item.messages:
            yield _joined(turn)
            turn = []
        yield item
    if turn:
        yield _joined(turn)


def _joined(items: list[Item]) -> Item:
    if len(items) == 1:
        return items[0]
    parts = [message for item in items for message in item.messages if isinstance(message, Assistant)]
    effort = next((item.effort for item in reversed(items) if item.effort), None)
    return Item((as_one_turn(parts),), {key: ids for item in items for key, ids in item.tokens.items()}, effort=effort)
