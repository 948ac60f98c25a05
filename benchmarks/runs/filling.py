"""Fills a new store with a made-up training run, by writing its rows.

The run has steps of 200 rollouts in groups of 8. A step's turns are stored in the order of their times, so those of
one episode lie apart in the file, as they do when rollouts run side by side. The reward rises from step to step.
"""

import zlib
from collections import defaultdict
from contextlib import closing
from itertools import count
from random import Random
from typing import Any, NamedTuple

import numpy as np

from tokenkeep_frontend.core.conversation import NO_TOOLS
from tokenkeep_frontend.episodes.digests import digest_of_tools
from tokenkeep_frontend.episodes.opening import open_database
from tokenkeep_frontend.episodes.records import Answer, Origin, Outcome, Position, Settings
from tokenkeep_frontend.episodes.sql.database import as_json, inserts
from tokenkeep_frontend.episodes.sql.schema import FORMAT

_STEP, _GROUP = 200, 8
_START, _STEP_SECONDS = 1_800_000_000, 120
_TOOLS, _OTHER_TOOLS = b"the main tools!", b"an agent's tool"
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "frequency_penalty": 0.0}
_SAMPLING |= {"presence_penalty": 0.0, "repetition_penalty": 1.0, "max_tokens": 4096}
_ERRORS = [(400, "context_length_exceeded", "the prompt is too long"), (503, "engine_unavailable", "no engine is up")]
_WARNINGS = [("malformed_call", "a call is not JSON"), ("call_rewritten", "the harness changed a call")]


class _Turn(NamedTuple):
    parent: int | None
    """Its index among the episode's turns."""
    tools: bytes = _TOOLS
    agent: str | None = None
    repeats: bool = False
    """Its request is that of the turn before."""


def fill(location: str, episodes: int, *, tokens: int = 100, turns: int | None = None) -> None:
    """A reply has about so many `tokens`. A tool's result has twice as many, and the opening ten times.

    `turns` gives every episode's main line that many, at least two.
    """
    run = _Run(tokens, turns)
    with closing(open_database(location, writable=True)) as database, database.transaction() as execute:
        for first in range(0, episodes, _STEP):
            rows = run.step(range(first, min(first + _STEP, episodes)), is_last=first + _STEP >= episodes)
            for table in "episodes", "prompts", "turns", "errors":
                execute(*inserts(table, sorted(rows[table])))
        execute(("UPDATE run SET finished = :count", {"count": episodes}))
        database.note_copied_keys(execute)


class _Run:
    def __init__(self, tokens: int, length: int | None) -> None:
        self._random, self._tokens, self._length, self._keys = Random(0), tokens, length, count(1)
        numbers = np.random.default_rng(0)
        self._ids = (numbers.zipf(1.2, 40 * tokens) % 150_000).astype("<u4").tobytes()
        self._logprobs = (-numbers.exponential(0.5, 40 * tokens)).astype("<f4").astype("<f8").tobytes()
        self._rows: dict[str, list[list[Any]]] = {}

    def step(self, numbers: range, *, is_last: bool) -> dict[str, list[list[Any]]]:
        """The rows of these episodes, by table. In the last step, some are still open."""
        random, self._rows = self._random, defaultdict(list)
        step = numbers[0] // _STEP
        plans = {number: self._plan() for number in numbers}
        created = {number: _START + (step + random.random() * 0.7) * _STEP_SECONDS for number in numbers}
        times = {number: [created[number] + 5 * index for index in range(len(plans[number]))] for number in numbers}
        order = sorted((time, number, index) for number in numbers for index, time in enumerate(times[number]))
        keys = {(number, index): next(self._keys) for _, number, index in order}
        for number, plan in plans.items():
            sampled = self._turns(number + 1, plan, [keys[number, index] for index in range(len(plan))], times[number])
            self._episode(number, times[number], sampled, is_open=is_last and number % 5 == 4)
        return self._rows

    def _plan(self) -> list[_Turn]:
        """One episode in 20 is long, and one in 5 has a second sample."""
        random = self._random
        lengths = (20, 60) if random.random() < 0.05 else (2, 10)
        length = self._length or random.randint(*lengths)
        plan = [_Turn(None), *map(_Turn, range(length - 1))]
        others = [
            [_Turn(length - 2, repeats=True), _Turn(length)],  # a reply that was asked for again
            [_Turn(0), _Turn(length)],  # a compacted history
            [_Turn(None, digest_of_tools(NO_TOOLS))],  # a title
            [_Turn(None, _OTHER_TOOLS, "explorer"), _Turn(length, _OTHER_TOOLS, "explorer")],
        ]
        return plan + random.choice(others) if random.random() < 0.2 else plan

    def _turns(self, episode: int, plan: list[_Turn], keys: list[int], times: list[float]) -> int:
        """Returns how many tokens they sampled."""
        random, total = self._random, 0
        history: list[bytes] = []
        for turn, key, time in zip(plan, keys, times, strict=True):
            parent = None if turn.parent is None else keys[turn.parent]
            history = history if turn.repeats else [random.randbytes(15)]
            first = 0 if turn.parent is None else 2 * turn.parent + 2
            position = Position(parent=parent, tools=turn.tools, first=first, history=history, agent=turn.agent)
            origin = Origin(id=random.randbytes(16).hex(), created=int(time), began=int(time * 1e9))
            sampling = _SAMPLING | {"grammar": random.random() < 0.001}
            added, sampled = self._size(2 if parent else 10), self._size(1)
            prompt = [key, episode, origin.id, origin.began, parent or 0, turn.tools, position.asked, turn.agent]
            prompt += [as_json(origin), as_json(sampling), as_json(position), self._ids[: 4 * added]]
            self._rows["prompts"].append([*prompt, self._message([{"role": "user", "content": "Go on."}], added)])
            answer = Answer(digest=random.randbytes(15), tiebreakers=[random.randbytes(6)] * 4, reasoned=True)
            reply = [key, episode, key, 0, answer.digest, as_json(answer), as_json(self._outcome(time, sampled))]
            reply += [self._ids[: 4 * sampled], self._logprobs[: 8 * sampled], b"\x90"]
            self._rows["turns"].append([*reply, self._message({"role": "assistant", "content": "Done."}, sampled)])
            total += sampled
        return total

    def _size(self, factor: int) -> int:
        return 1 + int(factor * self._tokens * self._random.uniform(0.2, 1.8))

    def _message(self, message: object, tokens: int) -> bytes:
        """It is padded to the size that so many tokens of text have when compressed."""
        return zlib.compress(as_json(message).encode()) + bytes(2 * tokens)

    def _outcome(self, time: float, tokens: int) -> Outcome:
        random, half = self._random, tokens // 2
        version = int(time - _START) // _STEP_SECONDS
        versions = [(str(version), 0, tokens)]
        if half and time + 2 > _START + (version + 1) * _STEP_SECONDS:  # the weights changed in this turn
            versions = [(str(version), 0, half), (str(version + 1), half, tokens)]
        ends = [0, 0, half, half, tokens - 1, tokens]
        kinds = "markup", "reasoning", "markup", "tool_call", "stop"
        return Outcome(
            finish_reason="length" if random.random() < 0.003 else "tool_calls",
            ends_on_token=True,
            warnings=[random.choice(_WARNINGS)] if random.random() < 0.01 else [],
            spans=[(kind, a, b, 4 * a, 4 * b, None) for kind, a, b in zip(kinds, ends, ends[1:], strict=False)],
            parts=[("reasoning", 4 * half), ("call", 0)],
            weight_versions=versions,
            cached_tokens=10 * tokens,
            seed=random.getrandbits(31),
        )

    def _episode(self, number: int, times: list[float], sampled: int, *, is_open: bool) -> None:
        random, key, group = self._random, number + 1, number // _GROUP
        skill = 0.85 - 0.6 * 0.95 ** (number // _STEP) + Random(group).uniform(-0.3, 0.3)
        reward = float(random.random() < skill)
        if random.random() < 0.03:
            status, code, message = random.choice(_ERRORS)
            self._rows["errors"].append([key, times[-1] + 1, random.randbytes(16).hex(), status, code, message])
            reward = 0.0
        settings = Settings(sampling={"temperature": 1.0}, group=f"task-{group}")
        row: list[Any] = [key, f"ep~{random.randbytes(16).hex()}", times[0], times[-1] + 5]
        if is_open:
            row += ["open", None, settings.group, None]
        else:
            row += ["finished", key, settings.group, reward]
        row += [None, len(times), sampled, 1, FORMAT, "{}", as_json(settings), as_json({"step": number // _STEP})]
        self._rows["episodes"].append(row)
