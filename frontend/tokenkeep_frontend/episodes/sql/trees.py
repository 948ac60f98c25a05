"""Reading a whole episode, as it is at one moment."""

from typing import Any

from msgspec import json

from ..records import Error, Position
from ..tree import Tree
from . import arrays, episodes, errors, images, turns
from .database import Database, Rows

_QUERIES = (
    episodes.BY_ID,
    "SELECT began, key, position FROM prompts WHERE episode = :episode",
    "SELECT key, prompt, digest FROM turns WHERE episode = :episode",
    errors.OF_EPISODE,
    turns.PROMPTS,
    turns.TURNS,
    arrays.OF_EPISODE,
    images.PLACES,
    images.FILES,
)


def tree(database: Database, episode_id: str) -> Tree | None:
    found, position_rows, digest_rows, error_rows, *of_tokens = _read(database, episode_id, *_QUERIES)
    if not found:
        return None
    prompt_rows, turn_rows, array_rows, places, files = of_tokens
    episode, positions = episodes.decoded(found[0]), _positions(position_rows, digest_rows)
    by_turn = arrays.by_turn(array_rows)

    def columns_of(turn: int, tokens: int) -> dict[str, Any]:
        return arrays.columns_of(by_turn.get(turn, {}), turn, tokens, episode.settings.columns)

    stored = turns.decoded(prompt_rows, turn_rows, images.by_prompt(places, files), columns_of)
    return Tree(episode, positions, stored, bool(places), [Error(*row) for row in error_rows])


def _read(database: Database, episode_id: str, *queries: str) -> list[Rows]:
    key = "(SELECT key FROM episodes WHERE id = :id)"
    return database.read(*((query.replace(":episode", key), {"id": episode_id}) for query in queries))


def _positions(prompt_rows: Rows, turn_rows: Rows) -> list[tuple[int, Position, bytes]]:
    answers: dict[int, list[tuple[int, bytes]]] = {}
    for key, prompt, digest in sorted(turn_rows):
        answers.setdefault(prompt, []).append((key, digest))
    positions = []
    for _, prompt, text in sorted(prompt_rows):
        position = json.decode(text, type=Position)
        positions += [(key, position, digest) for key, digest in answers[prompt]]
    return positions
