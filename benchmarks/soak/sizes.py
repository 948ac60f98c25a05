"""How much a run does."""

from dataclasses import dataclass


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
