"""The operations of `Store`, on either database. A usual turn is three round trips: `begin`, `answering` and `add`."""

import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from msgspec import json

from tokenkeep import Vocabulary
from tokenkeep.vocabulary import Pieces

from ...core.messages import Message
from ...errors import ApiError
from ..control import SILENT_SECONDS, Control, Worker
from ..limits import LimitReached, must_wait, passed_by
from ..records import (
    Begun,
    Call,
    Demand,
    Episode,
    FailedCall,
    Lineage,
    NewTurns,
    Node,
    Selection,
    Settings,
    StoredReply,
    StoredTurn,
    Verdict,
)
from ..store import Store, already_answered, check_vocabulary, ended, fingerprint
from ..summary import Summary
from ..tree import Nearest, Tree
from . import calls, episodes, errors, new_turns, summaries, trees
from .database import Database, Rows, as_json, inserts, reporting_damage
from .turns import Turns

_CONTROL = "SELECT control FROM run"
_WORKERS = f"SELECT state FROM workers WHERE seen > :now - {SILENT_SECONDS}"
_FORGOTTEN_SECONDS = 24 * 3600


class SqlStore(Store):
    def __init__(self, database: Database) -> None:
        self.writers = database.writers
        self._database = database
        self._worker = secrets.token_hex(8)
        self._stored_pieces: dict[int, set[int]] = {}

    # For a trainer

    @reporting_damage()
    def put(self, episode_id: str, settings: Settings, metadata: Any, *, opens: bool) -> Episode:
        with self._database.transaction() as execute:
            return episodes.put(execute, episode_id, settings, metadata, opens=opens)

    @reporting_damage()
    def finish(self, episode_id: str, verdict: Verdict) -> None:
        with self._database.transaction(durably=True) as execute:
            episodes.finish(execute, episodes.locked(execute, episode_id), verdict)

    @reporting_damage()
    def delete(self, episode_id: str) -> None:
        with self._database.transaction() as execute:
            episodes.remove(execute, episodes.locked(execute, episode_id))

    @reporting_damage()
    def expire_oldest(self, ttl: float) -> bool:
        with self._database.transaction() as execute:
            return episodes.expire_oldest(execute, ttl)

    @reporting_damage()
    def page(self, selection: Selection, limit: int | None = None) -> list[Episode]:
        (rows,) = self._database.read(episodes.listing(selection, limit))
        return list(map(episodes.decoded, rows))

    @reporting_damage()
    def summaries(self, after: int, limit: int) -> list[Summary]:
        return summaries.page(self._database, after, limit)

    def count_open(self) -> int:
        return int(self._select("SELECT count(*) FROM episodes WHERE status = 'open'")[0][0])

    def with_images(self) -> set[int]:
        query = "SELECT DISTINCT episode FROM turn_images CROSS JOIN turns WHERE turns.key = turn"
        return {key for (key,) in self._select(query)}

    @reporting_damage()
    def tree(self, episode_id: str) -> Tree | None:
        return trees.tree(self._database, episode_id)

    def pieces(self, episode: Episode) -> dict[int, bytes]:
        return Pieces(self._select("SELECT token, bytes FROM pieces WHERE vocabulary = :key", key=episode.vocabulary))

    # For a harness's call

    @reporting_damage()
    def joinable(self, episode_id: str, arrived: float) -> Episode | None:
        return episodes.joinable(*self._database.read(*episodes.finding_for_call(episode_id, arrived, locks=False)))

    @reporting_damage()
    def begin(self, call: Call, *, opens: bool) -> Begun | None:
        may_repeat = call.idempotency_key or (call.is_retry and not self._database.turned_away.has(call.episode_id))
        statements = [episodes.opening_for_call(call.episode_id)] if opens else []
        statements += episodes.finding_for_call(call.episode_id, call.arrived, locks=True)
        statements += calls.adding(call, self._worker), calls.finding_ahead(call)
        statements += [calls.finding_attempts(call)] if may_repeat else []
        found, is_shut_out, _, ahead, *attempts = self._database.write(*statements)[int(opens) :]
        episode = episodes.joinable(found, is_shut_out)
        if episode is None:
            return None
        earlier = calls.repeated(call, *attempts) if attempts else None
        if earlier and not earlier.is_answered:
            return Begun(episode, None, waits_for=1)
        # A retry waits too, since it may have to generate a reply of its own.
        waits = must_wait(episode, call.demand, [Demand(*row) for row in ahead])
        return Begun(episode, earlier.id if earlier else None, len(ahead) if waits else 0)

    @reporting_damage()
    def answering(self, episode: Episode, digests: Sequence[bytes], tools: bytes) -> dict[bytes, list[Node]]:
        return Turns(self._database, episode).answering(digests, tools)

    def issued(self, episode: Episode, call_ids: Collection[str]) -> set[str]:
        return Turns(self._database, episode).issued(call_ids)

    @reporting_damage()
    def replies_to(self, episode: Episode, request_id: str) -> list[Node]:
        return Turns(self._database, episode).replies_to(request_id)

    @reporting_damage()
    def stored_replies(self, episode: Episode, request_id: str) -> list[StoredTurn]:
        return Turns(self._database, episode).stored_replies(request_id)

    @reporting_damage()
    def first_replies(self, episode: Episode, request_ids: Collection[str]) -> dict[str, StoredReply]:
        return Turns(self._database, episode).first_replies(request_ids)

    @reporting_damage()
    def ancestry(self, episode: Episode, turn: int) -> list[Node]:
        return Turns(self._database, episode).ancestry(turn)

    @reporting_damage()
    def lineage(self, episode: Episode, turn: int, known: tuple[int, Lineage] | None = None) -> Lineage:
        return Turns(self._database, episode).lineage(turn, known)

    @reporting_damage()
    def messages_through(self, episode: Episode, turn: int) -> list[Message]:
        return Turns(self._database, episode).messages_through(turn)

    def add(self, episode: Episode, call: Call, new: NewTurns, vocabulary: Vocabulary) -> tuple[list[int], Nearest]:
        known = fingerprint(vocabulary)
        stored = self._stored_pieces.setdefault(known, set())
        tokens = np.unique(np.concatenate([new.prompt.added, *(turn.tokens.ids for turn in new.turns)]))
        unstored = [token for token in tokens.tolist() if token not in stored]
        pieces = [(known, token, vocabulary.pieces[token]) for token in unstored]
        *_, rows = self._database.write(
            *new_turns.adding(episode, call, new, known),
            *inserts("pieces", pieces, "ON CONFLICT DO NOTHING"),
            new_turns.finding_stored(episode, call, new),
        )
        stored.update(unstored)
        if not rows:
            raise self._why_not_added(episode, call, new, vocabulary)
        return [key for key, *_ in rows], Nearest(sum(rows[0][1:]))

    def _why_not_added(self, episode: Episode, call: Call, new: NewTurns, vocabulary: Vocabulary) -> ApiError:
        rows = self._select(f"{episodes.SELECT} WHERE key = :key", key=episode.key)
        if not rows or not self.still_wanted([call.id]):
            return ended()
        now = episodes.decoded(rows[0])
        check_vocabulary(now, vocabulary)
        (attempts,) = self._database.read(calls.finding_attempts(call))
        has_its_turn = call.idempotency_key and any(is_answered for _, is_answered in attempts)
        if not has_its_turn and (limit := passed_by(now, len(new.turns), new.sampled_tokens)):
            return LimitReached(now, limit)
        return already_answered("another request got the reply")

    # For a worker

    def end(self, call_ids: Collection[str]) -> None:
        self._database.turned_away.share()
        self._database.write(*calls.ending(call_ids))

    @reporting_damage()
    def add_errors(self, failed: Sequence[FailedCall]) -> None:
        self._database.turned_away.share()
        with self._database.transaction() as execute:
            for call in sorted(failed, key=lambda call: call.episode_id):
                opening = [episodes.opening_for_call(call.episode_id)] if call.opens else []
                finding = episodes.finding_for_call(call.episode_id, call.arrived, locks=True)
                *_, found, is_shut_out = execute(*opening, *finding)
                try:
                    episode = episodes.joinable(found, is_shut_out)
                except ApiError:
                    continue
                if episode:
                    execute(*errors.adding(episode.key, call))

    def turn_away(self, episode_id: str) -> None:
        self._database.turned_away.add(episode_id)

    def still_wanted(self, call_ids: Collection[str]) -> set[str]:
        return {call_id for (call_id,) in self._select("SELECT id FROM calls WHERE id IN :ids", ids=list(call_ids))}

    def heartbeat(self, state: Worker) -> None:
        query = """
            INSERT INTO workers VALUES (:id, :now, :state)
            ON CONFLICT (id) DO UPDATE SET seen = excluded.seen, state = excluded.state
        """
        self._database.write((query, {"id": self._worker, "state": as_json(state)}))

    def leave(self) -> None:
        query = f"DELETE FROM workers WHERE id = :id OR seen < :now - {_FORGOTTEN_SECONDS}"
        self._database.write((query, {"id": self._worker}))

    def close(self) -> None:
        self._database.close()

    # For the run as a whole

    @reporting_damage()
    def control(self) -> tuple[Control, int]:
        ((control, endings),) = self._select("SELECT control, endings FROM run")
        return json.decode(control, type=Control), endings

    @reporting_damage()
    def workers(self) -> tuple[Control, list[Worker]]:
        return _control_and_workers(*self._database.read((_CONTROL, {}), (_WORKERS, {})))

    @reporting_damage()
    def change_control(self, change: Callable[[Control, list[Worker]], Control]) -> Control:
        with self._database.transaction(durably=True) as execute:
            rows = execute((f"{_CONTROL} FOR UPDATE", {}), (f"{_WORKERS} AND id != :id", {"id": self._worker}))
            control = change(*_control_and_workers(*rows))
            execute(("UPDATE run SET control = :control", {"control": as_json(control)}))
            return control

    def _select(self, query: str, **values: Any) -> Rows:
        return self._database.read((query, values))[0]


def _control_and_workers(control: Rows, workers: Rows) -> tuple[Control, list[Worker]]:
    return json.decode(control[0][0], type=Control), [json.decode(state, type=Worker) for (state,) in workers]
