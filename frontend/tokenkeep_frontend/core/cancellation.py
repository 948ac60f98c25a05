"""A thread cannot be stopped from outside, so long work on a prompt looks now and then whether it is still wanted."""

from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event

abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


def is_abandoned() -> bool:
    event = abandoned.get()
    return event is not None and event.is_set()


def stop_if_abandoned() -> None:
    if is_abandoned():
        raise CancelledError
