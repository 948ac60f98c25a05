"""One row's contenders. They take each request in a random order, so that the machine's drift is the same for all."""

import random
import time
from dataclasses import dataclass

import httpx
import msgspec

from ..engine import Script
from ..replies import Incomplete
from ..results import Results
from ..workloads import Workload
from .contenders import Contender, is_ours
from .conversations import Conversation
from .dialects import Dialect
from .rows import CPU, EPISODE, OURS, PLAIN, TOKENS, WAIT

# Frontends differ a little in how they print JSON, and in the white space after a marker.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class _Cost:
    cpu_ms: float
    wait_ms: float
    tokens: float


class Race:
    def __init__(
        self, http: httpx.Client, contenders: dict[str, Contender], dialect: Dialect, episode: str = ""
    ) -> None:
        self._http = http
        self._contenders = dict(contenders)
        self._dialect = dialect
        self._episode = episode
        self._chance = random.Random(1)
        self._costs: dict[str, list[_Cost]] = {name: [] for name in contenders}
        self._failures: dict[str, str] = {}

    def send(self, conversations: list[Conversation], reply: Workload, *, measured: bool) -> None:
        """To all. A peer that cannot answer drops out."""
        costs = {}
        for name in self._chance.sample(list(self._contenders), len(self._contenders)):
            try:
                costs[name] = self.send_to(name, conversations, reply, settle=measured)
            except Incomplete as error:
                if is_ours(name):
                    raise Incomplete(f"{name}: {error}") from None
                self._drop(name, str(error))
        if not measured:
            return
        ours = costs[OURS].tokens
        for name, cost in costs.items():
            if not is_ours(name) and abs(cost.tokens / ours - 1) > _TOLERANCE:
                self._drop(name, f"its prompt has {cost.tokens:,.0f} tokens, and ours {ours:,.0f}")
            else:
                self._costs[name].append(cost)

    def send_to(self, name: str, conversations: list[Conversation], reply: Workload, *, settle: bool = False) -> _Cost:
        """One after the other. Returns their mean cost."""
        server, engine = self._contenders[name].server, self._contenders[name].engine
        script = Script(reply.ids)
        self._post(engine.url("/scripts"), msgspec.json.encode([script]))
        if name == PLAIN:
            conversations = [each.without_images() for each in conversations]
        bodies = [msgspec.json.encode(self._dialect.write(each)) for each in conversations]
        url = server.url((self._episode if name == EPISODE else "") + self._dialect.route)

        used, started = server.cpu_seconds(), time.monotonic()
        replies = [self._post(url, body) for body in bodies]
        waited = time.monotonic() - started
        if settle:
            time.sleep(0.02)  # what it does after the reply counts too
        used = server.cpu_seconds() - used
        tokens = sum(self._dialect.check(each, reply, peer=not is_ours(name)) for each in replies)
        return _Cost(used * 1e3 / len(bodies), waited * 1e3 / len(bodies), tokens / len(bodies))

    def report(self, results: Results, row: str) -> None:
        for name, costs in self._costs.items():
            results.add(CPU, row, name, *(cost.cpu_ms for cost in costs))
            results.add(WAIT, row, name, *(cost.wait_ms for cost in costs))
            results.add(TOKENS, row, name, *(cost.tokens for cost in costs))
        for name, failure in self._failures.items():
            results.note(CPU, f"{row}. {name}: not run, since {failure}")

    def _drop(self, name: str, failure: str) -> None:
        del self._contenders[name], self._costs[name]
        self._failures[name] = failure

    def _post(self, url: str, body: bytes) -> bytes:
        response = self._http.post(url, content=body, headers={"content-type": "application/json"})
        if response.status_code != 200:
            raise Incomplete(f"it answered {response.status_code}: {response.text[:300]}")
        return response.content
