"""Storing a call's turns in one round trip.

No statement can wait for the result of another, so the first insert checks all that must hold, and each later one
takes its keys from the row which that made. If it made none, nothing is stored.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import msgpack

from ..records import Call, Episode, NewTurn, NewTurns
from . import arrays, calls, images
from .database import Statement, as_json
from .turns import ID, LOGPROB

_LONGEST_CALL_ID = 64  # only our random IDs are looked up, and an ID that a model writes can be of any length
_NO_LIMIT = 1 << 62

_PROMPT = "FROM prompts WHERE request = :call AND prompts.episode = :episode"
_TURNS = "FROM prompts CROSS JOIN turns WHERE request = :call AND prompts.episode = :episode AND prompt = prompts.key"
_TURN = f"{_TURNS} AND choice = :choice"

_SIBLING = "SELECT 1 FROM prompts WHERE episode = :episode AND parent = :parent AND request != :call"
_STORED = f"""
    SELECT turns.key, EXISTS ({_SIBLING}), EXISTS ({_SIBLING} AND tools = :tools),
        EXISTS ({_SIBLING} AND tools = :tools AND asked = :asked)
    {_TURNS} ORDER BY choice
"""
_ADDING_PROMPT = """
    INSERT INTO prompts (
        episode, request, began, parent, tools, asked, agent, origin, sampling, position, added, messages
    )
    SELECT key, :call, :began, :parent, :tools, :asked, :agent, :origin, :sampling, :position, :added, :messages
    FROM episodes WHERE key = :episode AND coalesce(vocabulary, :vocabulary) = :vocabulary
        AND EXISTS (SELECT 1 FROM calls WHERE calls.id = :call)
"""
# This worker may have been silent for so long that it was taken for dead, and another call took this one's place.
_WITHIN_LIMITS = "AND turns + :turns <= :most_turns AND sampled_tokens + :tokens <= :most_tokens"
_UNLESS_KEY_IS_ANSWERED = f"""
    AND NOT EXISTS (SELECT 1 FROM calls WHERE episode = :episode AND {calls.WITH_SAME_KEY} AND {calls.IS_ANSWERED})
"""
_ADDING_TURN = f"""
    INSERT INTO turns (episode, prompt, choice, digest, answer, outcome, ids, logprobs, alternatives, message)
    SELECT episode, key, :choice, :digest, :answer, :outcome, :ids, :logprobs, :alternatives, :message {_PROMPT}
"""
_COUNTING = f"""
    UPDATE episodes SET updated = :now, vocabulary = :vocabulary,
        turns = turns + :turns, sampled_tokens = sampled_tokens + :tokens
    WHERE key = :episode AND EXISTS (SELECT 1 {_PROMPT})
"""


def adding(episode: Episode, call: Call, new: NewTurns, vocabulary: int) -> Iterator[Statement]:
    position, known, limits = new.position, _known(episode, call, new), episode.settings.limits
    counts = {"vocabulary": vocabulary, "turns": len(new.turns), "tokens": new.sampled_tokens}
    yield "SELECT 1 FROM episodes WHERE key = :episode FOR UPDATE", known
    prompt = {
        "most_turns": limits.turns or _NO_LIMIT,
        "most_tokens": limits.tokens or _NO_LIMIT,
        "began": new.origin.began,
        "agent": position.agent,
        "origin": as_json(new.origin),
        "sampling": as_json(new.prompt.sampling),
        "position": as_json(position),
        "added": new.prompt.added.astype(ID).tobytes(),
        "messages": new.messages,
    }
    conditions = _WITHIN_LIMITS + (_UNLESS_KEY_IS_ANSWERED if call.idempotency_key else "")
    yield _ADDING_PROMPT + conditions, known | counts | prompt
    if new.parent_alias:
        query = f"INSERT INTO aliases SELECT episode, :alias, parent {_PROMPT} ON CONFLICT DO NOTHING"
        yield query, known | {"alias": new.parent_alias}
    for choice, turn in enumerate(new.turns):
        yield from _adding_turn(known | {"choice": choice}, turn)
    yield from images.adding(_TURN, known | {"choice": 0}, new.images)
    yield _COUNTING, known | counts
    yield "UPDATE calls SET worker = NULL WHERE id = :call", known


def finding_stored(episode: Episode, call: Call, new: NewTurns) -> Statement:
    """Each turn's key, and whether an earlier prompt has the same parent, the same tools too, and the same request."""
    return _STORED, _known(episode, call, new)


def _known(episode: Episode, call: Call, new: NewTurns) -> dict[str, Any]:
    place = {"parent": new.position.parent or 0, "tools": new.position.tools, "asked": new.position.asked}
    return calls.values_of(call) | place | {"episode": episode.key}


def _adding_turn(known: dict[str, Any], turn: NewTurn) -> Iterator[Statement]:
    own = {
        "digest": turn.answer.digest,
        "answer": as_json(turn.answer),
        "outcome": as_json(turn.outcome),
        "ids": turn.tokens.ids.astype(ID).tobytes(),
        "logprobs": turn.tokens.logprobs.astype(LOGPROB).tobytes(),
        "alternatives": msgpack.encode(turn.tokens.alternatives),
        "message": turn.message,
    }
    yield _ADDING_TURN, known | own
    yield from arrays.adding(_TURN, known, turn.arrays)
    for alias in turn.aliases:
        query = f"INSERT INTO aliases SELECT turns.episode, :alias, turns.key {_TURN} ON CONFLICT DO NOTHING"
        yield query, known | {"alias": alias}
    for call_id, _ in turn.answer.calls:
        if len(call_id) <= _LONGEST_CALL_ID:
            query = f"INSERT INTO tool_calls SELECT episode, :call_id {_PROMPT} ON CONFLICT DO NOTHING"
            yield query, known | {"call_id": call_id}
