"""What an argument of `collect` stands for: a file, a folder of shards, or a dataset on the hub."""

import csv
import lzma
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import CommandError
from ..files import STATE
from .csv_files import csv_records
from .formats import HUB_PREFIX, HUB_USAGE, hub_parts, hub_records, json_records, table_records, text_records
from .records import Record, ending, uncompressed

_KINDS = {
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".json": "JSON",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".csv": "CSV",
    ".tsv": "CSV",
}
"""The kinds of file that are read from a folder. A `.txt` there is more likely a note or a licence."""
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SPLIT = re.compile("(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


class Part(NamedTuple):
    """One file of an input."""

    label: str
    """What stands before a record's `line` in a message, as in `q.csv, line`."""
    id_prefix: str
    records: Iterator[Record]


class Input:
    def __init__(self, given: str) -> None:
        self.given = given
        self.path = None if given.startswith(HUB_PREFIX) else Path(given)
        if self.path is None:
            name, subset, split = hub_parts(given)
            self.name = "-".join(filter(None, [Path(name).name, subset, split]))
        elif self.path.is_dir():
            self.name = self.path.resolve().name
        elif self.path.exists():
            self.name = uncompressed(self.path).stem
        else:
            raise CommandError(f"cannot read {given}: No such file or directory. A dataset on the hub is {HUB_USAGE}.")
        self.identity = os.path.abspath(self.path) if self.path else given
        """A name that is the same from any working directory.

        Links are not followed: the hub's cache links to hashes.
        """

    def parts(self, prompt_columns: set[str], *, only_the_start: bool) -> list[Part]:
        """The input's files. `prompt_columns`, in lower case, are used to tell a header from a title or a prompt."""
        if self.path is None:
            return [Part(f"{self.given}, row", "", hub_records(self.given, streaming=only_the_start))]
        if self.path.is_dir():
            return [_file(shard, f"{shard.relative_to(self.path)}:", prompt_columns) for shard in _shards(self.path)]
        return [_file(self.path, "", prompt_columns)]


def _file(path: Path, id_prefix: str, prompt_columns: set[str]) -> Part:
    unit = "row" if ending(path) in (".parquet", ".arrow") else "line"
    return Part(f"{path}, {unit}", id_prefix, _records(path, prompt_columns))


def _records(path: Path, prompt_columns: set[str]) -> Iterator[Record]:
    try:
        match ending(path):
            case ".parquet" | ".arrow":
                yield from table_records(path)
            case ".csv" | ".tsv":
                yield from csv_records(path, prompt_columns)
            case ".txt":
                yield from text_records(path, prompt_columns)
            case _:
                yield from json_records(path)
    except UnicodeError:
        raise CommandError(
            f"cannot read {path}: it is not UTF-8 text. Save it as that, or give its name the ending of its format."
        ) from None
    except (OSError, EOFError, ValueError, KeyError, NotImplementedError, csv.Error, lzma.LZMAError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _shards(folder: Path) -> list[Path]:
    """A folder's data files. Mixed formats or splits are refused, since they may be duplicates or a test set."""
    shards = sorted(path for path in folder.rglob("*") if _is_shard(path, folder))
    if not shards:
        raise CommandError(f"{folder} holds no file that ends in {', '.join(_KINDS)}")
    endings = sorted({ending(shard) for shard in shards})
    if len({_KINDS[each] for each in endings}) > 1:
        raise CommandError(f"{folder} mixes {' and '.join(endings)} files: name the files, or a folder of one kind")
    splits = {"-".join(_SPLIT.findall(str(shard.relative_to(folder)).lower())[:1]) for shard in shards} - {""}
    if len(splits) > 1:
        names = sorted(splits)
        raise CommandError(f"{folder} holds the splits {', '.join(names)}: choose one, as in hf:{folder}:{names[-1]}")
    return shards


def _is_shard(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    is_output = path.parent != folder and path.with_name(STATE).exists()
    return path.is_file() and ending(path) in _KINDS and not (is_hidden or is_output or path.name in _METADATA)
