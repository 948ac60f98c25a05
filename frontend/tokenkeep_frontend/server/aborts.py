"""Aborting requests: one by its client's `rid`, from any worker, or all of this worker's for a trainer.

With several workers, each request that has a `rid` also listens on a Unix socket that is named after it, in a shared
folder. The kernel then keeps the IDs unique, and closes the sockets of a worker that dies.
"""

import asyncio
import hashlib
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from ..errors import ApiError, bad_request


class Aborts:
    def __init__(self, shared_folder: Path | None) -> None:
        self._folder = shared_folder
        self._here: dict[str, Callable[[], None]] = {}
        self._all: set[Callable[[], None]] = set()

    @contextmanager
    def in_flight(self, abort: Callable[[], None]) -> Iterator[None]:
        self._all.add(abort)
        try:
            yield
        finally:
            self._all.remove(abort)

    def abort_all(self) -> None:
        for abort in self._all:
            abort()

    @contextmanager
    def listening(self, rid: str, abort: Callable[[], None]) -> Iterator[None]:
        if rid in self._here:
            raise _taken()
        with _listening_at(_path(self._folder, rid), abort) if self._folder else nullcontext():
            self._here[rid] = abort
            try:
                yield
            finally:
                del self._here[rid]

    def abort(self, rid: str) -> bool:
        """Returns whether a request with exactly this ID was in flight."""
        if rid in self._here:
            self._here[rid]()
            return True
        return self._folder is not None and _reach(_path(self._folder, rid), b"abort")


def _path(folder: Path, rid: str) -> Path:
    return folder / hashlib.sha256(rid.encode()).hexdigest()[:24]  # a socket's path must be short


def _taken() -> ApiError:
    return bad_request("rid", "another request in flight has this ID")


@contextmanager
def _listening_at(path: Path, abort: Callable[[], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        path.parent.mkdir(mode=0o700, exist_ok=True)  # old temporary folders get cleaned away
        if path.exists() and not _reach(path, b""):
            path.unlink(missing_ok=True)
        try:
            listener.bind(str(path))
        except OSError:
            if not path.exists():
                raise
            raise _taken() from None

        def on_message() -> None:
            loop.remove_reader(listener.fileno())
            abort()

        loop.add_reader(listener.fileno(), on_message)
        try:
            yield
        finally:
            loop.remove_reader(listener.fileno())
            path.unlink(missing_ok=True)


def _reach(path: Path, message: bytes) -> bool:
    """Send `message`, if there is one, to the socket at `path`. Returns whether anyone listens there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        try:
            sender.connect(str(path))
            with suppress(BlockingIOError):  # A full queue means that the listener has been told already.
                if message:
                    sender.send(message)
        except (FileNotFoundError, ConnectionError):
            return False
    return True
