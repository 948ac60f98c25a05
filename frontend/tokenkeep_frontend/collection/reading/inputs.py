"""What an argument of `collect` stands for: a file, a folder of shards, or a dataset on the hub."""

import lzma
import os
import re
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from ...errors import CommandError
from ..files import STATE
from . import hub
from .json_files import json_records
from .records import Record, from_extra
from .tables import arrow_records, csv_records, parquet_records

_READERS: dict[str, Callable[[BufferedReader, Path], Iterator[Record]]] = {
    ".jsonl": json_records,
    ".ndjson": json_records,
    ".json": json_records,
    ".parquet": parquet_records,
    ".arrow": arrow_records,
    ".csv": csv_records,
    ".tsv": csv_records,
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SPLIT = re.compile("(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


class Part(NamedTuple):
    """One file of an input."""

    label: str
    unit: str
    """What its records' `line` counts."""
    id_prefix: str
    records: Iterator[Record]


class Input:
    def __init__(self, given: str) -> None:
        self.given = given
        self.path = None if given.startswith(hub.PREFIX) else Path(given)
        if self.path is None:
            name, subset, split = hub.hub_parts(given)
            self.name = "-".join(filter(None, [Path(name).name, subset, split]))
        elif self.path.is_dir():
            self.name = self.path.resolve().name
        elif self.path.exists():
            self.name = _uncompressed(self.path).stem
        else:
            raise CommandError(f"cannot read {given}: No such file or directory. A dataset on the hub is {hub.USAGE}.")
        self.identity = os.path.abspath(self.path) if self.path else given
        """The same from any working directory. A link is not followed: in the hub's cache, it leads to a hash."""

    def parts(self, *, only_the_start: bool) -> list[Part]:
        if self.path is None:
            return [Part(self.given, "row", "", hub.hub_records(self.given, streaming=only_the_start))]
        if self.path.is_dir():
            return [_file(shard, f"{shard.relative_to(self.path)}:") for shard in _shards(self.path)]
        return [_file(self.path, "")]


def _file(path: Path, id_prefix: str) -> Part:
    reader = _READERS.get(_ending(path), json_records)

    def records() -> Iterator[Record]:
        try:
            with _open(path) as file:
                yield from reader(file, path)
        except (OSError, EOFError, ValueError, KeyError, NotImplementedError, lzma.LZMAError) as error:
            raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None

    return Part(str(path), "line" if reader is json_records else "row", id_prefix, records())


def _open(path: Path) -> BufferedReader:
    codec = _CODECS.get(path.suffix.lower())
    if codec is None:
        return path.open("rb")
    if codec == "xz":  # pyarrow lacks it
        return BufferedReader(lzma.open(path))
    return BufferedReader(from_extra("pyarrow", path).input_stream(str(path), compression=codec))


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _CODECS else path


def _ending(path: Path) -> str:
    return _uncompressed(path).suffix.lower()


def _shards(folder: Path) -> list[Path]:
    """Files that may be the same rows twice, or a test set, are not mixed in."""
    shards = sorted(path for path in folder.rglob("*") if _is_shard(path, folder))
    if not shards:
        raise CommandError(f"{folder} holds no file that ends in {', '.join(_READERS)}")
    endings = sorted({_ending(shard) for shard in shards})
    if len({_READERS[ending] for ending in endings}) > 1:
        raise CommandError(f"{folder} mixes {' and '.join(endings)} files: name the files, or a folder of one kind")
    splits = {"-".join(_SPLIT.findall(str(shard.relative_to(folder)).lower())[:1]) for shard in shards} - {""}
    if len(splits) > 1:
        names = sorted(splits)
        raise CommandError(f"{folder} holds the splits {', '.join(names)}: choose one, as in hf:{folder}:{names[-1]}")
    return shards


def _is_shard(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    is_output = path.parent != folder and path.with_name(STATE).exists()
    return path.is_file() and _ending(path) in _READERS and not (is_hidden or is_output or path.name in _METADATA)
