"""Finding one episode in a store, and reading all that its view needs."""

import zlib
from contextlib import closing
from typing import Any, NamedTuple

from msgspec import Struct, json

from ...episodes.opening import name_of, open_database
from ...episodes.records import Origin, Selection
from ...episodes.sql.database import Database, reporting_damage
from ...episodes.sql.store import SqlStore
from ...episodes.store import Store, not_found
from ...episodes.tree import Tree
from ...errors import ApiError, CommandError, or_fail

_MOST_LISTED = 5
_REQUESTS = "SELECT key, origin, messages FROM prompts WHERE episode = :episode"
_REPLIES = "SELECT key, prompt, message FROM turns WHERE episode = :episode"


class Function(Struct):
    name: str
    arguments: str


class Call(Struct):
    function: Function


class StoredMessage(Struct):
    """The part of a message of OpenAI's chat that decides which turn a request continues."""

    role: str
    content: str | list[dict[str, Any]]
    """A list has texts, and the digests of images."""
    name: str | None = None
    tool_call_id: str = ""
    tool_calls: list[Call] = []


class Request(NamedTuple):
    origin: Origin
    messages: list[StoredMessage]
    """The messages after its parent's reply. If the harness sent that reply back changed, it comes first."""


class Exchange(NamedTuple):
    request: Request
    """The choices of one request have the same object."""
    reply: StoredMessage


class StoredEpisode(NamedTuple):
    tree: Tree
    exchanges: dict[int, Exchange]
    """By the keys of the turns."""
    pieces: dict[int, bytes]
    """Each token's bytes."""


def read_episode(location: str, id_prefix: str) -> StoredEpisode:
    with or_fail(name_of(location), ApiError), closing(open_database(location, writable=False)) as database:
        store = SqlStore(database)
        episode_id = _find(store, id_prefix)
        tree = store.tree(episode_id)
        if tree is None:
            raise not_found(episode_id)
        exchanges = _exchanges(database, tree.episode.key)
        if not tree.turns.keys() <= exchanges.keys():  # it was removed between the two reads
            raise not_found(episode_id)
        return StoredEpisode(tree, exchanges, store.pieces(tree.episode))


def _find(store: Store, id_prefix: str) -> str:
    """A whole ID wins over the longer IDs that start with it. IDs are sorted, so it comes first."""
    ids = [episode.id for episode in store.page(Selection(id_prefix=id_prefix), limit=_MOST_LISTED + 1)]
    if len(ids) == 1 or id_prefix in ids:
        return ids[0]
    if not ids:
        raise not_found(f"whose ID starts with {id_prefix}" if id_prefix else "in this store")
    listed = ", ".join(ids[:_MOST_LISTED])
    if len(ids) > _MOST_LISTED:
        listed += " and more"
    if id_prefix:
        raise CommandError(f"several IDs start with {id_prefix}: {listed}")
    raise CommandError(f"choose an episode with --episode ID: the store has {listed}")


@reporting_damage()
def _exchanges(database: Database, episode: int) -> dict[int, Exchange]:
    request_rows, reply_rows = database.read(*((query, {"episode": episode}) for query in (_REQUESTS, _REPLIES)))
    requests = {
        key: Request(json.decode(origin, type=Origin), json.decode(zlib.decompress(messages), type=list[StoredMessage]))
        for key, origin, messages in request_rows
    }
    return {
        key: Exchange(requests[prompt], json.decode(zlib.decompress(reply), type=StoredMessage))
        for key, prompt, reply in reply_rows
    }
