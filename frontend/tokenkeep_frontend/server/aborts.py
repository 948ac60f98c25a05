"""Requests by their clients' own IDs, so that any worker can abort one.

Each such request listens on a Unix socket that is named after its ID, in a folder that the workers share. The kernel
then keeps the IDs apart, and forgets those of a worker that died.
"""

import asyncio
import hashlib
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import bad_request


class Aborts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def listening(self, rid: str, abort: Callable[[], None]) -> Iterator[None]:
        loop, path = asyncio.get_running_loop(), self._path(rid)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
            if path.exists() and not _reach(path, b""):
                path.unlink(missing_ok=True)
            try:
                listener.bind(str(path))
            except OSError:
                if not path.exists():
                    raise
                raise bad_request("rid", "another request in flight has this ID") from None

            def on_message() -> None:
                loop.remove_reader(listener.fileno())
                abort()

            loop.add_reader(listener.fileno(), on_message)
            try:
                yield
            finally:
                loop.remove_reader(listener.fileno())
                path.unlink(missing_ok=True)

    def abort(self, rid: str) -> bool:
        """Returns whether a request with exactly this ID was in flight."""
        return _reach(self._path(rid), b"abort")

    def _path(self, rid: str) -> Path:
        return self._folder / hashlib.sha256(rid.encode()).hexdigest()[:24]  # a socket's path must be short


def _reach(path: Path, message: bytes) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        try:
            sender.connect(str(path))
            with suppress(BlockingIOError):  # it has been told already
                if message:
                    sender.send(message)
        except (FileNotFoundError, ConnectionError):
            return False
    return True
