"""Reading the summaries of many episodes at once. A run has many turns, so little is done for each."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct, json

from ..records import Episode, Error, Position
from ..roles import Line, lines_of
from ..summary import Summary
from ..tree import Outline
from . import episodes
from .database import Database, Rows
from .turns import ID

_PAGE = "WHERE key > :after ORDER BY key LIMIT :limit"
_IN_PAGE = f"episode IN (SELECT key FROM episodes {_PAGE})"
# Rollouts run side by side, so their turns are mixed in the file. Going by the prompts' keys reads each page once.
# Neither database reads a long column to give its length.
_TURNS = f"""
    SELECT prompts.episode, began, turns.key, parent, agent, position, digest, outcome,
        (length(added) + length(ids)) / {ID.itemsize}, sampling LIKE :constrained
    FROM prompts CROSS JOIN turns
    WHERE prompts.key IN (SELECT key FROM prompts WHERE {_IN_PAGE}) AND prompt = prompts.key
"""
_ERRORS = f"SELECT episode, time, status, code, message FROM errors WHERE {_IN_PAGE}"


class _Outcome(Struct, gc=False):
    """An `Outcome` without its spans, which are most of it."""

    finish_reason: str
    warnings: tuple[tuple[str, str], ...] = ()
    weight_versions: tuple[tuple[str, int, int], ...] = ()


_decode_outcome = json.Decoder(_Outcome).decode
_decode_position = json.Decoder(Position).decode


def page(database: Database, after: int, limit: int) -> list[Summary]:
    values = {"after": after, "limit": limit, "constrained": '%"grammar":true%'}
    queries = f"{episodes.SELECT} {_PAGE}", _TURNS, _ERRORS
    found, turn_rows, error_rows = database.read(*((query, values) for query in queries))
    turns, errors = _by_episode(turn_rows), _by_episode(error_rows)
    return [
        _summary(episode, turns.get(episode.key, []), errors.get(episode.key, []))
        for episode in map(episodes.decoded, found)
    ]


def _by_episode(rows: Rows) -> dict[int, Rows]:
    """A row begins with its episode and a time. They are sorted here, since a database would copy them to do so."""
    return {episode: list(own) for episode, own in groupby(sorted(rows), itemgetter(0))}


def _summary(episode: Episode, turns: Rows, error_rows: Rows) -> Summary:
    errors = [Error(status, code, message, time) for _, time, status, code, message in error_rows]
    if not turns:
        return Summary(episode, [], [], errors, [], 0, {})
    _, began, keys, parents, agents, positions, digests, texts, sizes, constrained = zip(*turns, strict=True)
    if len(set(parents)) == len(keys) and not any(agents):  # no turn has a sibling, as in most episodes
        lines, lengths = [Line(0, keys[-1], "main", None, None)], [sum(sizes)]
    else:
        decoded = {text: _decode_position(text) for text in set(positions)}  # the choices of a request share one
        placed: Any = zip(keys, map(decoded.get, positions), digests, strict=True)
        lines = lines_of(Outline(episode, list(placed)))
        through = {0: 0}
        for key, parent, size in zip(keys, parents, sizes, strict=True):
            through[key] = through[parent] + size
        lengths = [through[line.leaf] for line in lines]
    outcomes = list(map(_decode_outcome, texts))
    warnings = [code for outcome in outcomes for code, _ in outcome.warnings] + ["constrained"] * sum(constrained)
    cut_turns = [outcome.finish_reason for outcome in outcomes].count("length")
    return Summary(episode, lines, lengths, errors, warnings, cut_turns, _versions(episode, began, outcomes))


def _versions(episode: Episode, began: Sequence[int], outcomes: list[_Outcome]) -> dict[str, float]:
    """Gives `Summary.versions`.

    A store has no time for a change of weights in the middle of a turn, so the episode's last change stands in for it.
    """
    times: dict[str, float] = {}
    last = None
    for nanoseconds, outcome in zip(began, outcomes, strict=True):
        for version, first_token, _ in outcome.weight_versions:
            if first_token:
                times.setdefault(version, episode.updated)
            elif version != last:
                times[version] = min(times.get(version, float("inf")), nanoseconds / 1e9)
                last = version
    latest = float("inf")
    for version in reversed(times):  # each was in use before those that followed it
        latest = times[version] = min(latest, times[version])
    return times
