"""A thread cannot be stopped from outside, so long work on a prompt looks now and then whether it is still wanted."""

from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event

abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


def stop_if_abandoned() -> None:
    event = abandoned.get()
    if event and event.is_set():
        raise CancelledError
