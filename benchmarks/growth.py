"""Requests and episodes of awkward shapes, at one size and at ten times that. A cost should grow no more."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import msgspec

from . import processes
from .bench import Bench
from .engine import Script
from .load import CHAT
from .processes import AS_TRAINER, Server
from .replies import Incomplete

TABLE = "Growth"
_QUESTION = {"role": "user", "content": "Go on."}


class _Trial:
    def __init__(self, bench: Bench, server: Server, http: httpx.Client, store: Path) -> None:
        self._bench, self._server, self._http, self._store = bench, server, http, store

    def branching(self, turns: int) -> None:
        def body(history: list[dict[str, Any]]) -> dict[str, Any]:
            return {"messages": [{"role": "system", "content": f"It is {time.time()}."}, *history]}

        history: list[dict[str, Any]] = [_QUESTION]
        for _ in range(turns - 1):
            history += [self._replies("/episodes/one", body(history))[0], _QUESTION]
        with self._measured(f"Turn {turns:,} of an episode that branches on each"):
            self._replies("/episodes/one", body(history))

    def choices(self, n: int) -> None:
        words = 25 * self._bench.length
        body = {"messages": [{"role": "user", "content": " word" * words}], "n": n}
        row = f"n={n} at {words:,} tokens, in an episode"
        with self._measured(row):
            self._replies("/episodes/one", body | {"chat_template_kwargs": {"notes": "x" * words}})
        stored = sum(path.stat().st_size for path in self._store.parent.iterdir())
        self._bench.results.add(TABLE, row, "MB stored", stored / 1e6)

    def shared_turns(self, turns: int) -> None:
        history: list[dict[str, Any]] = [_QUESTION]
        for _ in range(turns):
            history += [self._replies("/episodes/one", {"messages": history, "n": 2})[0], _QUESTION]
        row = f"Safetensors of {turns:,} turns with n=2"
        with self._measured(row), self._http.stream("GET", "/episodes/one?format=safetensors") as response:
            pieces = response.raise_for_status().iter_bytes()
            header = int.from_bytes(next(pieces)[:8], "little")
            self._bench.results.add(TABLE, row, "MB of header", header / 1e6)
            self._bench.results.add(TABLE, row, "MB sent", sum(map(len, pieces)) / 1e6)

    def calls(self, count: int) -> None:
        function = {"name": "run", "arguments": "{}"}
        calls = [{"id": f"call_{number}", "type": "function", "function": function} for number in range(count)]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in calls]
        with self._measured(f"{count:,} calls in one message, with their results, in an episode"):
            self._replies(
                "/episodes/one", {"messages": [_QUESTION, {"role": "assistant", "tool_calls": calls}, *results]}
            )

    def ignored_field(self, count: int) -> None:
        body = {"messages": [_QUESTION], "unknown": msgspec.Raw(b"[" + b"[]," * count + b"[]]")}
        with self._measured(f"{count:,} empty arrays in a field that is ignored"):
            self._replies("", body)

    def _replies(self, base: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        response = self._http.post(base + CHAT, content=msgspec.json.encode(body))
        if response.status_code != 200 or len(response.json()["choices"]) != body.get("n", 1):
            raise Incomplete(response.text[:200])
        return [{"role": "assistant", "content": each["message"]["content"]} for each in response.json()["choices"]]

    @contextmanager
    def _measured(self, row: str) -> Iterator[None]:
        before, used = self._server.reset_peak(), self._server.cpu_seconds()
        yield
        self._bench.results.add(TABLE, row, "ms of CPU", (self._server.cpu_seconds() - used) * 1e3)
        self._bench.results.add(TABLE, row, "MB more at the peak", (self._server.peak() - before) / 1e6)


_SIZES: dict[Callable[[_Trial, int], None], int] = {
    _Trial.branching: 200,
    _Trial.choices: 51,
    _Trial.shared_turns: 68,
    _Trial.calls: 2_000,
    _Trial.ignored_field: 1_000_000,
}


def measure(bench: Bench) -> None:
    bench.results.note(TABLE, "Each row has a new worker, which has served one short request.")
    with processes.engine() as engine, httpx.Client(trust_env=False) as http:
        scripts = msgspec.json.encode([Script(bench.writer.workload("plain", 5).ids)])
        http.post(engine.url("/scripts"), content=scripts).raise_for_status()
        for shape, size in _SIZES.items():
            for each in [size // 10] if bench.quick else [size, 10 * size]:
                with _trial(bench, engine) as trial:
                    shape(trial, each)


@contextmanager
def _trial(bench: Bench, engine: Server) -> Iterator[_Trial]:
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        with (
            processes.tokenkeep(bench.folder, engine, *processes.keeping(store)) as server,
            httpx.Client(base_url=server.url(""), headers=AS_TRAINER, trust_env=False, timeout=180) as http,
        ):
            http.post(f"/episodes/warm{CHAT}", json={"messages": [_QUESTION]}).raise_for_status()
            yield _Trial(bench, server, http, store)
