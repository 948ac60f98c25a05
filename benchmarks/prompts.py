"""What a request costs when its prompt is long and its reply is short, as an agent's is."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import msgspec

from . import processes
from .bench import Bench
from .engine import Script
from .environments import NO_PEERS, PEERS, python_in
from .load import CHAT
from .processes import Server
from .replies import Incomplete, Received
from .workloads import TOOL, Workload

CPU = "Requests: ms of CPU for each"
WAIT = "Requests: ms until the whole reply has come"
MEMORY = "Requests: MB resident"

NEXT_TURN, DOCUMENT, HISTORY, SHORT = "one more turn", "first request: a text", "first request: 100 calls", "short"
FULL = "after 20 million new tokens"
OURS, EPISODE, DYNAMO = "tokenkeep", "tokenkeep, in an episode", "Dynamo"
OTHER_TOKENIZERS = {f"{DYNAMO} --tokenizer {name}": name for name in ("fastokens", "basetenkenizer")}

_CALLS = 100
_Body = dict[str, Any]


@dataclass(frozen=True)
class _Contender:
    server: Server
    engine: Server
    route: str = CHAT


def measure(bench: Bench) -> None:
    with _contenders(bench) as contenders, httpx.Client(trust_env=False, timeout=180) as http:
        for table, name in product((CPU, WAIT), contenders):
            bench.results.add(table, name, NEXT_TURN)  # so that the rows are in this order
        run = _Run(bench, contenders, http)
        run.next_turn()
        contenders.pop(EPISODE)
        run.first_requests()
        run.short_requests()
        run.fill_caches()


@contextmanager
def _contenders(bench: Bench) -> Iterator[dict[str, _Contender]]:
    with ExitStack() as stack:
        engine = stack.enter_context(processes.engine())
        store = Path(stack.enter_context(TemporaryDirectory()), "episodes")
        ours, keeping = (
            _Contender(stack.enter_context(processes.tokenkeep(bench.folder, engine, *flags)), engine)
            for flags in ((), ("--episodes", str(store)))
        )
        contenders = {OURS: ours, EPISODE: replace(keeping, route=f"/episodes/one{CHAT}")}
        if python := python_in(PEERS):
            for name, tokenizer in {DYNAMO: "default", **OTHER_TOKENIZERS}.items():
                started = processes.dynamo(python, bench.folder, "--tokenizer", tokenizer)
                contenders[name] = _Contender(*stack.enter_context(started))
        else:
            bench.results.note(CPU, f"{DYNAMO}: {NO_PEERS}")
        yield contenders


class _Run:
    """The contenders take each request in a random order, so that the machine's drift is the same for all."""

    def __init__(self, bench: Bench, contenders: dict[str, _Contender], http: httpx.Client) -> None:
        self._bench, self._contenders, self._http = bench, contenders, http
        self._chance = random.Random(1)
        self._tokens = 50 * bench.length
        self._call, self._answer = bench.writer.workload("tool", 50), bench.writer.workload("plain", 20)

    def next_turn(self) -> None:
        self._bench.results.note(
            CPU,
            f"*{NEXT_TURN}*: a conversation is played from its start, with a streamed call of 50 tokens and a new "
            f"result in each turn. These are the 31 turns around the {_CALLS}th, at about {self._tokens:,} tokens.",
        )
        self._play(self._call)
        messages = [_question("Go on.")]
        for number in range(_CALLS + 16):
            body = self._call.request(None, messages=messages, stream_options={"include_usage": True})
            self._send(self._call, [body], NEXT_TURN if number >= _CALLS - 15 else None)
            messages = [*messages, *self._call_and_result(number)]

    def first_requests(self) -> None:
        self._bench.results.note(CPU, f"A *first request* has about {self._tokens:,} new tokens, and a reply of 20.")
        self._play(self._answer)
        for _ in self._bench.repeats(15):
            rounds = [message for number in range(_CALLS) for message in self._call_and_result(number)]
            history = [_question(self._text(20)), *rounds]
            for column, messages in (DOCUMENT, [_question(self._text(self._tokens))]), (HISTORY, history):
                self._send(self._answer, [self._unstreamed(messages)], column)

    def short_requests(self) -> None:
        note = "has 200 new tokens in and 20 out, and is not streamed. Each repeat is the mean of 200, one at a time."
        self._bench.results.note(CPU, f"A *{SHORT}* request {note}")
        self._play(self._answer)
        for column in None, *(SHORT for _ in self._bench.repeats(7)):
            bodies = [self._unstreamed([_question(self._text(192))]) for _ in range(self._bench.length // 10)]
            self._send(self._answer, bodies, column)

    def fill_caches(self) -> None:
        """With random words too, since an encoder may keep each word that it has seen."""
        self._play(self._answer)
        for name, contender in self._contenders.items():
            self._bench.results.add(MEMORY, name, "after these requests", contender.server.megabytes())
        ours, tokens = self._contenders[OURS], 0
        while tokens < 10_000 * self._bench.length:
            words = " ".join(self._chance.randbytes(4).hex().translate(_LETTERS) for _ in range(self._tokens // 10))
            texts = [f"{self._text(self._tokens // 200)} {words[start::50]}" for start in range(50)]
            body = self._unstreamed(list(map(_question, texts)))
            tokens += _check(self._post(ours, msgspec.json.encode(body)), self._answer, body)
        self._bench.results.add(MEMORY, OURS, FULL, ours.server.megabytes())

    def _send(self, workload: Workload, bodies: list[_Body], column: str | None) -> None:
        encoded, counts = list(map(msgspec.json.encode, bodies)), []
        for name, contender in self._chance.sample(list(self._contenders.items()), len(self._contenders)):
            used, started = contender.server.cpu_seconds(), time.monotonic()
            replies = [self._post(contender, data) for data in encoded]
            waited = time.monotonic() - started
            if column:
                time.sleep(0.02)  # what it does after the reply counts too
                self._bench.results.add(CPU, name, column, (contender.server.cpu_seconds() - used) / len(bodies) * 1e3)
                self._bench.results.add(WAIT, name, column, waited / len(bodies) * 1e3)
            counts.append(sum(_check(reply, workload, body) for reply, body in zip(replies, bodies, strict=True)))
        # Template engines differ a little in how they print JSON.
        if column and max(counts) > 1.02 * min(counts):
            raise Incomplete(f"{column}: the contenders' prompts differ in length: {counts}")

    def _post(self, contender: _Contender, data: bytes) -> bytes:
        url, headers = contender.server.url(contender.route), {"content-type": "application/json"}
        response = self._http.post(url, content=data, headers=headers)
        if response.status_code != 200:
            raise Incomplete(f"status {response.status_code}: {response.text}")
        return response.content

    def _play(self, workload: Workload) -> None:
        for contender in self._contenders.values():
            script = msgspec.json.encode([Script(workload.ids)])
            self._http.post(contender.engine.url("/scripts"), content=script).raise_for_status()

    def _unstreamed(self, messages: list[_Body]) -> _Body:
        return self._answer.request(None, messages=messages, stream=False)

    def _call_and_result(self, number: int) -> list[_Body]:
        function = {"name": TOOL, "arguments": json.dumps(self._call.arguments, ensure_ascii=False)}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        return [
            {"role": "assistant", "content": "", "reasoning_content": self._call.reasoning, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": self._text(max(self._tokens // _CALLS - 60, 10))},
        ]

    def _text(self, tokens: int) -> str:
        return self._bench.writer.prose(self._chance, tokens)[0]


_LETTERS = str.maketrans("0123456789", "ghilmnorst")


def _question(text: str) -> _Body:
    return {"role": "user", "content": text}


def _check(reply: bytes, workload: Workload, body: _Body) -> int:
    """Returns the length of its prompt."""
    received = Received()
    if body["stream"]:
        received.feed(reply)
    else:
        received.add(reply)
    received.check(workload, body)
    if not received.prompt_tokens:
        raise Incomplete("the reply does not count its prompt's tokens")
    return received.prompt_tokens
