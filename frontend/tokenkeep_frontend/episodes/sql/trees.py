"""Reading a whole episode, as it is at one moment."""

from typing import Any

from msgspec import json

from ..records import Error, Position
from ..tree import Outline, Tree
from . import arrays, episodes, errors, images, turns
from .database import Database, Rows

_OUTLINE = (
    episodes.BY_ID,
    "SELECT began, key, position FROM prompts WHERE episode = :episode",
    "SELECT key, prompt, digest FROM turns WHERE episode = :episode",
    images.EXIST,
    errors.OF_EPISODE,
)
_TOKENS = turns.PROMPTS, turns.TURNS, arrays.OF_EPISODE, images.PLACES, images.FILES


def tree(database: Database, episode_id: str) -> Tree | None:
    *of_outline, prompt_rows, turn_rows, array_rows, places, files = _read(database, episode_id, *_OUTLINE, *_TOKENS)
    outline = _outline(*of_outline)
    if outline is None:
        return None
    by_turn, kept = arrays.by_turn(array_rows), outline.episode.settings.columns

    def columns_of(turn: int, tokens: int) -> dict[str, Any]:
        return arrays.columns_of(by_turn.get(turn, {}), turn, tokens, kept)

    stored = turns.decoded(prompt_rows, turn_rows, images.by_prompt(places, files), columns_of)
    return Tree(**vars(outline), turns=stored)


def _read(database: Database, episode_id: str, *queries: str) -> list[Rows]:
    key = "(SELECT key FROM episodes WHERE id = :id)"
    return database.read(*((query.replace(":episode", key), {"id": episode_id}) for query in queries))


def _outline(found: Rows, prompt_rows: Rows, turn_rows: Rows, has_images: Rows, error_rows: Rows) -> Outline | None:
    if not found:
        return None
    answers: dict[int, list[tuple[int, bytes]]] = {}
    for key, prompt, digest in sorted(turn_rows):
        answers.setdefault(prompt, []).append((key, digest))
    positions = []
    for _, prompt, text in sorted(prompt_rows):
        position = json.decode(text, type=Position)
        positions += [(key, position, digest) for key, digest in answers[prompt]]
    return Outline(episodes.decoded(found[0]), positions, bool(has_images), [Error(*row) for row in error_rows])
