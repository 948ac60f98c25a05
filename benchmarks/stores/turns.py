"""One more turn, on both stores. They take each request in a random order, so that drift is the same for both."""

import random
import time

from ..bench import Bench
from ..postgres import Postgres
from ..processes import Server
from ..prompts.conversations import Author, Conversation
from . import meters
from .hosts import Episode, Hosts
from .proxy import Proxy, Trip

TABLE, IDLE = "One more turn", "An idle worker"
SQLITE, POSTGRES = "On SQLite: ms of CPU", "On PostgreSQL: ms of CPU"
TRIPS, DATABASE, TOKENS = "Round trips", "The database: ms of CPU", "Tokens"

SAME, IN_TURN = "The same host", "Two hosts in turn"
UNSEEN, AFTER_UNSEEN = "A host that has not seen the episode", "That host's next turn"
SHORT = "A short turn"

_WARM_UP_TURNS = 4
_IDLE_SECONDS = 6  # long enough for all that a worker does unasked


class Turns:
    def __init__(
        self, bench: Bench, author: Author, on_sqlite: Hosts, on_postgres: Hosts, postgres: Postgres, proxy: Proxy
    ) -> None:
        self._bench, self._author, self._postgres, self._proxy = bench, author, postgres, proxy
        self._hosts = {SQLITE: on_sqlite, POSTGRES: on_postgres}
        self._chance = random.Random(1)
        self._tokens, self._calls, self._reach = (10_000, 10, 2) if bench.quick else (100_000, 100, 15)
        self._background = self._watch_idle()

    def measure(self, suffix: str = "") -> None:
        long = self._tokens, self._calls
        self._around(SAME + suffix, *long, hosts=1)
        self._around(IN_TURN + suffix, *long, hosts=2)
        for _ in range(5):
            episodes = self._played(self._author.conversation(*long, more=2), self._calls)
            self._turn(episodes, 1, UNSEEN + suffix)
            self._turn(episodes, 1, AFTER_UNSEEN + suffix)
            for episode in episodes.values():
                episode.check()
        for _ in range(2 * self._reach + 1):
            self._turn(self._played(self._author.conversation(100, 1, more=1), 1), 0, SHORT + suffix)

    def _watch_idle(self) -> set[str]:
        """Gives the statements that the servers send while they have no request."""
        used = {name: hosts.servers[0].cpu_seconds() for name, hosts in self._hosts.items()}
        first, database = len(self._proxy.trips), meters.Cpu(self._postgres)
        time.sleep(_IDLE_SECONDS)
        trips, workers = self._proxy.trips[first:], len(self._hosts[POSTGRES].servers)
        costs = {name: (hosts.servers[0].cpu_seconds() - used[name]) * 1e3 for name, hosts in self._hosts.items()}
        costs |= {DATABASE: database.seconds() * 1e3 / workers, TRIPS: len(trips) / workers}
        for column, cost in costs.items():
            self._bench.results.add(IDLE, "In a second", column, cost / _IDLE_SECONDS)
        return {statement for trip in trips for statement in trip.statements}

    def _around(self, row: str, tokens: int, calls: int, *, hosts: int) -> None:
        """The turns before and after the one that has so many tokens."""
        first = calls - self._reach
        conversation = self._author.conversation(tokens, calls, self._reach + 1)
        episodes = self._played(conversation, first - _WARM_UP_TURNS)
        for number in range(first - _WARM_UP_TURNS, len(conversation.rounds)):
            self._turn(episodes, number % hosts, row if number >= first else None)
        for episode in episodes.values():
            episode.check()

    def _played(self, conversation: Conversation, turns: int) -> dict[str, Episode]:
        episodes = {name: Episode(hosts, conversation) for name, hosts in self._hosts.items()}
        for episode in episodes.values():
            episode.play(turns)
        return episodes

    def _turn(self, episodes: dict[str, Episode], host: int, row: str | None) -> None:
        for name in self._chance.sample(list(episodes), len(episodes)):
            costs = self._costs(name, episodes[name], self._hosts[name].servers[host])
            if row:
                for column, cost in costs.items():
                    self._bench.results.add(TABLE, row, column, cost)

    def _costs(self, name: str, episode: Episode, server: Server) -> dict[str, float]:
        body = episode.next_body()
        time.sleep(0.02)  # for what the request before it left to do
        database, first, used = meters.Cpu(self._postgres), len(self._proxy.trips), server.cpu_seconds()
        episode.send(server, body)
        time.sleep(0.02)  # what it does after the reply counts too
        costs = {name: (server.cpu_seconds() - used) * 1e3}
        if name == POSTGRES:
            trips = [trip for trip in self._proxy.trips[first:] if self._is_for_turn(trip)]
            costs |= {TRIPS: len(trips), DATABASE: database.seconds() * 1e3, TOKENS: episode.tokens}
        return costs

    def _is_for_turn(self, trip: Trip) -> bool:
        is_background = bool(trip.statements) and self._background.issuperset(trip.statements)
        return not (is_background or trip.is_first)
