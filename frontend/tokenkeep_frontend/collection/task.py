"""What the user asked `collect` for."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from .layouts.sample import Layout

Turns = Literal["last", "first", "all"]


class Shard(NamedTuple):
    number: int = 0
    of: int = 1

    @property
    def suffix(self) -> str:
        """The suffix of the shard's folders and of its lock file."""
        return f"-{self.number}-of-{self.of}" if self.of > 1 else ""

    def folder(self, out: Path, name: str) -> Path:
        return out / f"{name}{self.suffix}"


class Task(Struct, frozen=True, kw_only=True):
    inputs: list[str]
    layout: Layout = Layout()
    limit: int | None = None
    shard: Shard = Shard()
    turns: Turns = "last"
    n: int = 1
    request: dict[str, Any]
    """The fields of a chat request that all samples share."""
    keep: list[str] = []
    concurrency: int = 1
    cap: int | None = None
    retry_refused: bool = False
    allow_empty_reasoning: bool = False
    allow_truncated: bool = False

    def chosen(self, samples: int) -> range:
        """The samples that this run takes from an input of this size."""
        return range(self.shard.number, min(samples, self.limit or samples), self.shard.of)
