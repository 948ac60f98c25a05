"""Servers that share one store, and an agent's episode on them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import msgspec

from .. import processes
from ..engine import Script
from ..processes import AS_TRAINER, Server
from ..prompts.conversations import Conversation
from ..prompts.dialects import DIALECTS
from ..replies import Incomplete
from ..workloads import Workload

CHAT = DIALECTS["chat"]


@dataclass(frozen=True)
class Hosts:
    servers: list[Server]
    engine: Server
    http: httpx.Client

    def script(self, reply: Workload) -> None:
        self.http.post(self.engine.url("/scripts"), content=msgspec.json.encode([Script(reply.ids)])).raise_for_status()


@contextmanager
def started(folder: Path, store: Path | str, count: int = 2) -> Iterator[Hosts]:
    with processes.engine() as engine, httpx.Client(trust_env=False, timeout=180) as http, ExitStack() as stack:
        launches = [processes.tokenkeep(folder, engine, *processes.keeping(store)) for _ in range(count)]
        with ThreadPoolExecutor() as pool:
            servers = list(pool.map(stack.enter_context, launches))
        yield Hosts(servers, engine, http)


class Episode:
    def __init__(self, hosts: Hosts, conversation: Conversation) -> None:
        self.turns = 0
        self.sampled = 0
        self.tokens = 0
        """In the latest prompt and its reply."""
        self._hosts, self._conversation = hosts, conversation
        opened = (
            hosts.http.post(hosts.servers[0].url("/episodes"), json={}, headers=AS_TRAINER).raise_for_status().json()
        )
        self.path = f"/episodes/{opened['id']}"
        self.headers = {"authorization": f"Bearer {opened['api_key']}", "content-type": "application/json"}

    def next_body(self) -> bytes:
        """The engine is then set to answer it."""
        self._hosts.script(self._conversation.rounds[self.turns].call)
        return msgspec.json.encode(CHAT.write(self._conversation.until(self.turns)))

    def send(self, server: Server, body: bytes) -> None:
        response = self._hosts.http.post(server.url(self.path + CHAT.route), content=body, headers=self.headers)
        if response.status_code != 200:
            raise Incomplete(f"a turn got {response.status_code}: {response.text[:300]}")
        call = self._conversation.rounds[self.turns].call
        self.tokens = CHAT.check(response.content, call, peer=False) + len(call.ids)
        self.turns += 1
        self.sampled += len(call.ids)

    def play(self, turns: int) -> None:
        """On the first server."""
        for _ in range(turns):
            self.send(self._hosts.servers[0], self.next_body())

    def check(self) -> None:
        response = self._hosts.http.get(self._hosts.servers[0].url(self.path), headers=AS_TRAINER)
        shapes = [
            (len(each["turns"]), len(each["input_ids"])) for each in response.raise_for_status().json()["samples"]
        ]
        if shapes != [(self.turns, self.tokens)]:
            raise Incomplete(f"{self.turns} turns and {self.tokens} tokens became samples of these sizes: {shapes}")
