"""How much a run does."""

from dataclasses import dataclass

SETTLING_SECONDS = 20  # a worker keeps an idle connection to the engine for a few seconds


@dataclass(frozen=True)
class Size:
    requests: int
    """In all rounds. Retries, and the streams that are held before the rounds, come on top."""
    rounds: int
    warm_rounds: int
    """Bounded caches fill in these, and Python keeps the memory of its busiest moment for reuse."""
    memory_slack: float
    """The share by which memory may grow after them."""
    clients: int
    held_streams: int
    hold_seconds: float
    client_timeout: int
    updates: int
    """In each round, as are the kills."""
    engine_kills: int
    worker_kills: int
    deadline: float


FULL = Size(
    requests=250_000,
    rounds=10,
    warm_rounds=3,
    memory_slack=0.05,
    clients=300,
    held_streams=1000,
    hold_seconds=15,
    client_timeout=5,
    updates=20,
    engine_kills=2,
    worker_kills=2,
    deadline=1800,
)
QUICK = Size(
    requests=2000,
    rounds=2,
    warm_rounds=1,
    memory_slack=0.05,
    clients=100,
    held_streams=100,
    hold_seconds=2,
    client_timeout=2,
    updates=4,
    engine_kills=1,
    worker_kills=1,
    deadline=300,
)


@dataclass(frozen=True)
class ClusterSize:
    """Of a run on PostgreSQL."""

    episodes: int
    """All are open at once."""
    clients: int
    """So many turns are in flight at a time."""
    updates: int
    engine_kills: int
    crashes: int
    """Of the database. A server is killed after each."""
    deadline: float


FULL_CLUSTER = ClusterSize(episodes=4000, clients=500, updates=40, engine_kills=4, crashes=4, deadline=900)
QUICK_CLUSTER = ClusterSize(episodes=480, clients=80, updates=6, engine_kills=4, crashes=1, deadline=300)
