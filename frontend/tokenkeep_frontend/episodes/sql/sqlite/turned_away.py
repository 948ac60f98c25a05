"""When each episode last had a call fail before it began.

The call's retry may reach another worker at once, and the store may be busy or locked just then. So this is a file of
its own, which is written without a lock: a hash table of times, most of it holes. If two episodes share a slot, a retry
is generated afresh where it could have been repeated.
"""

import os
import struct
import time
import zlib
from contextlib import suppress
from pathlib import Path

from ..database import RETRY_SECONDS

_SLOTS = 1 << 20
_TIME = struct.Struct("<I")


class TurnedAwayFile:
    def __init__(self, store: Path) -> None:
        self._file = os.open(f"{store}.away", os.O_RDWR | os.O_CREAT, 0o600)

    def add(self, episode_id: str) -> None:
        with suppress(OSError):  # if the disk is full, the retry will fail anyway
            os.pwrite(self._file, _TIME.pack(int(time.time())), _offset(episode_id))

    def share(self) -> None:
        """There is nothing to do, since all workers read the same file."""

    def has(self, episode_id: str) -> bool:
        (at,) = _TIME.unpack(os.pread(self._file, _TIME.size, _offset(episode_id)).ljust(_TIME.size, b"\0"))
        return bool(at > time.time() - RETRY_SECONDS)

    def close(self) -> None:
        os.close(self._file)


def _offset(episode_id: str) -> int:
    return zlib.crc32(episode_id.encode()) % _SLOTS * _TIME.size
