"""Measures the chosen rows, one model at a time."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from ..bench import Bench
from ..processes import AS_TRAINER
from ..replies import Incomplete
from . import contenders
from .contenders import Contender
from .conversations import Author, Conversation, Round
from .dialects import DIALECTS, UNSTREAMED
from .models import Model
from .race import Race
from .rows import CPU, DOCUMENT, EPISODE, FULL, HISTORY, MEMORY, OURS, PLAIN, QWEN3, ROWS, SHORT, USED, Row

_WARM_UP_TURNS = 4
_LETTERS = str.maketrans("0123456789", "ghilmnorst")


def measure(bench: Bench) -> None:
    by_model: dict[str, list[Row]] = {QWEN3: []} if "memory" in bench.options.rows else {}
    for row in (row for name, row in ROWS.items() if name in bench.options.rows):
        if flag := bench.options.missing_flag(row.model):
            bench.results.add(CPU, row.title, OURS)
            bench.results.note(CPU, f"{row.title}: not run, since it needs `{flag}`.")
        else:
            by_model.setdefault(row.model, []).append(row)
    with TemporaryDirectory() as scratch, httpx.Client(trust_env=False, timeout=180) as http:
        run = _Run(bench, http, Path(scratch))
        for model, rows in by_model.items():
            run.measure(model, rows)


class _Run:
    def __init__(self, bench: Bench, http: httpx.Client, scratch: Path) -> None:
        self._bench = bench
        self._http = http
        self._scratch = scratch
        self._models: dict[str, Model] = {}
        self._tokens = 50 * bench.length

    def measure(self, name: str, rows: list[Row]) -> None:
        model = self._model(name)
        with self._contenders(model, rows) as running:
            for row in rows:
                print(f"        {row.title}", file=sys.stderr)
                self._row(row, model, running).report(self._bench.results, row.title)
            if name == QWEN3 and "memory" in self._bench.options.rows:
                self._memory(model, running)

    def _model(self, name: str) -> Model:
        if name not in self._models:
            self._models[name] = Model(name, self._bench, self._scratch / name)
        return self._models[name]

    @contextmanager
    def _contenders(self, model: Model, rows: list[Row]) -> Iterator[dict[str, Contender]]:
        bench = self._bench
        episodes = any(row.episode_limit for row in rows)
        plain_model = next((row.plain_model for row in rows), None)
        peers = not plain_model and (model.name == QWEN3 or not bench.quick)
        with ExitStack() as stack:
            running = stack.enter_context(contenders.started(bench, model, episodes=episodes, peers=peers))
            if plain_model and not bench.quick:
                # A server of its own, whose caches have not seen the same text.
                plain = contenders.started(bench, self._model(plain_model), episodes=False, peers=False)
                running[PLAIN] = stack.enter_context(plain)[OURS]
            yield running

    def _row(self, row: Row, model: Model, running: dict[str, Contender]) -> Race:
        if not row.episode_limit:
            running = {name: each for name, each in running.items() if name != EPISODE}
        if row == SHORT:
            return self._short_requests(model, running)
        if row in (DOCUMENT, HISTORY):
            return self._first_requests(row, model, running)
        return self._next_turns(row, model, running)

    def _next_turns(self, row: Row, model: Model, running: dict[str, Contender]) -> Race:
        calls, reach = (row.calls // 10, 1) if self._bench.quick else (row.calls, 15)
        note = f"the {2 * reach + 1} turns around {self._tokens:,} tokens. Each has a new result, and streams a call."
        self._bench.results.note(CPU, f"*One more turn* is of {note}")
        whole = Author(row, model).conversation(self._tokens, calls, reach + 1)
        episode = f"/episodes/{list(ROWS.values()).index(row)}"
        race = Race(self._http, running, DIALECTS[row.dialect], episode)
        first = calls - reach - _WARM_UP_TURNS
        if EPISODE in running:
            # An episode has stored each turn, while a cache needs only the one before.
            for number in range(first):
                race.send_to(EPISODE, [whole.until(number)], whole.rounds[number].call)
        for number in range(first, len(whole.rounds)):
            race.send([whole.until(number)], whole.rounds[number].call, measured=number >= calls - reach)
        if EPISODE in running:
            self._check_episode(running[EPISODE].server.url(episode), whole.rounds)
        return race

    def _check_episode(self, url: str, rounds: list[Round]) -> None:
        samples = self._http.get(url, headers=AS_TRAINER).raise_for_status().json()["samples"]
        turns = [len(sample["turns"]) for sample in samples]
        if turns != [len(rounds)]:
            raise Incomplete(f"an episode of {len(rounds)} turns has samples of {turns} turns")

    def _first_requests(self, row: Row, model: Model, running: dict[str, Contender]) -> Race:
        self._bench.results.note(CPU, f"A *first request* has about {self._tokens:,} new tokens, and a reply of 20.")
        author, race = Author(row, model), Race(self._http, running, UNSTREAMED)
        calls = row.calls // 10 if self._bench.quick else row.calls
        race.send([author.conversation(self._tokens // 10, calls // 10)], author.answer(), measured=False)
        for _ in self._bench.repeats(5):
            race.send([author.conversation(self._tokens, calls)], author.answer(), measured=True)
        return race

    def _short_requests(self, model: Model, running: dict[str, Contender]) -> Race:
        count = self._bench.length // 20
        note = f"has 200 new tokens in and 20 out, and is not streamed. Each repeat is the mean of {count}."
        self._bench.results.note(CPU, f"A *short request* {note}")
        author, race = Author(SHORT, model), Race(self._http, running, UNSTREAMED)
        for measured in False, *(True for _ in self._bench.repeats(7)):
            questions = [f"{author.prose.read(60)}\n\n{author.code.read(130)}" for _ in range(count)]
            conversations = [Conversation(question, [], []) for question in questions]
            race.send(conversations, author.answer(), measured=measured)
        return race

    def _memory(self, model: Model, running: dict[str, Contender]) -> None:
        """The caches are filled with random words too, since an encoder may keep each word that it has seen."""
        bench, chance = self._bench, random.Random(1)
        for name, contender in running.items():
            bench.results.add(MEMORY, USED, name, contender.server.megabytes())
        race, call, tokens = Race(self._http, running, UNSTREAMED), model.call("Next.", "more"), 0.0
        while tokens < (200_000 if bench.quick else 20_000_000):
            rounds = []
            for number in range(50):
                words = " ".join(chance.randbytes(4).hex().translate(_LETTERS) for _ in range(self._tokens // 500))
                text = bench.writer.prose(chance, self._tokens // 200)[0]
                rounds.append(Round(f"call_{number}", call, f"{text} {words}"))
            tokens += race.send_to(OURS, [Conversation("Go on.", [], rounds)], model.answer("Enough.", "Done.")).tokens
        bench.results.add(MEMORY, FULL, OURS, running[OURS].server.megabytes())
