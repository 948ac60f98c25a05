"""Figures for a file of rows, ours or another script's, kept up as it grows."""

import re
import time
from bisect import bisect_right
from codecs import BOM_UTF8
from collections import Counter
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from ..errors import CommandError, or_fail
from ..files import without_nan
from .files import REFUSED, ROWS, STATE, read_state
from .progress import rate_and_time_left

_BINS = 8
Count = Annotated[int, Meta(ge=0)]

# No tokenizer is at hand, so markers are known by their look.
_MARKER = re.compile(
    r"<[|｜][^\s<>]{1,40}[|｜]>"
    r"|</?(?:\w+:)?(?:think|tool_calls?|tool_response|arg_key|arg_value)>|<function=|<end_of_turn>|◁/?think▷"
    r"|\[/?(?:THINK|TOOL_CALLS|ARGS|INST)\]"
)


class _RowUsage(Struct):
    prompt_tokens: Any = None
    completion_tokens: Count | None = None


class _Text(Struct):
    # These stay undecoded, since only whether they are empty matters.
    reasoning: Raw = Raw()
    reasoning_content: Raw = Raw()
    content: Any = None


class _Warning(Struct):
    code: str


class _RowTurn(Struct):
    warnings: list[_Warning] = []


class _Tokenkeep(_RowTurn):
    turns: list[_RowTurn] = []


class _RowChoice(Struct):
    tokenkeep: Any = None
    finish_reason: Any = None
    message: _Text | None = None


class _AnyRow(_Text):
    completion_tokens: Count | None = None
    usage: _RowUsage | None = None
    finish_reason: Any = None
    choices: Raw = Raw()
    prompt_tokens: Any = None
    end_reason: Any = None
    tokenkeep: Any = None


_decode_row = msgspec.json.Decoder(_AnyRow, strict=False).decode  # pandas writes counts as 16.0
_decode_choices = msgspec.json.Decoder(list[_RowChoice]).decode


class Lengths(Struct):
    total: int
    mean: float
    median: float
    p95: int
    longest: int


class Figures(Struct, kw_only=True):
    """A dataset's statistics. None stands for what the files do not tell."""

    dataset: str
    path: str
    done: int
    failed: int | None
    samples: int | None
    total_tokens: int
    cap: int | None
    mean: float | None
    median: float | None
    p95: int | None
    histogram: list[tuple[int, int, int]]
    """(shortest length, longest length, rows)."""
    finish_reasons: dict[str, int]
    end_reasons: dict[str, int]
    empty_reasoning_share: float | None
    prompt_tokens: Lengths | None
    warnings: dict[str, int] | None
    """How many rows have each warning code."""
    markers_in_content: dict[str, int] | None
    """How many rows have each marker in their content."""
    tokens_per_second: float | None
    seconds_left: float | None
    last_row_age_seconds: float | None
    unfinished_line: int | None
    """The number of a last line that is torn, or still being written."""


def find_datasets(path: Path) -> list[Path]:
    """The files of rows under this path: every .jsonl file, and those that `collect` has not yet created."""
    ours = {state.with_name(ROWS) for state in path.rglob(STATE)}
    files = [path] if path.is_file() else sorted(ours.union(path.rglob("*.jsonl")))
    if not files:
        raise CommandError(f"{path} holds no .jsonl file" if path.exists() else f"{path} does not exist")
    return files


class Watcher:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._restart(None)

    def figures(self) -> Figures:
        """Read what is new, and add it all up."""
        with or_fail(f"cannot read {self._path}"):
            modified = self._read_on()
        path, lengths = self._path, self._lengths
        outputs = _summary(lengths)
        rows, tokens = lengths.total(), outputs.total if outputs else 0
        state = read_state(path.parent) if path.name == ROWS else None
        failed = _count_lines(path.with_name(REFUSED))
        if state:
            rate, left = rate_and_time_left(state, rows, failed, tokens, modified)
        else:
            rate, left = self._own_rate(tokens), None
        return Figures(
            dataset=path.resolve().parent.name if path.name == ROWS else path.stem,
            path=str(path),
            done=rows,
            failed=failed if state else None,
            samples=state.samples if state else None,
            total_tokens=tokens,
            cap=state.cap if state else None,
            mean=outputs.mean if outputs else None,
            median=outputs.median if outputs else None,
            p95=outputs.p95 if outputs else None,
            histogram=_histogram(lengths),
            finish_reasons=dict(self._finishes.most_common()),
            empty_reasoning_share=(rows - self._reasoning[True]) / rows if self._reasoning else None,
            end_reasons=dict(self._ends.most_common()),
            prompt_tokens=_summary(self._prompts),
            warnings=None if self._warnings is None else dict(self._warnings.most_common()),
            markers_in_content=None if self._markers is None else dict(self._markers.most_common()),
            tokens_per_second=rate,
            seconds_left=left,
            last_row_age_seconds=max(0, time.time() - modified) if rows else None,
            unfinished_line=self._line + 1 if self._unfinished else None,
        )

    def _restart(self, inode: int | None) -> None:
        self._inode, self._offset, self._line, self._unfinished = inode, 0, 0, False
        self._lengths: Counter[int] = Counter()
        self._finishes: Counter[str] = Counter()
        self._reasoning: Counter[bool] = Counter()
        self._prompts: Counter[int] = Counter()
        self._ends: Counter[str] = Counter()
        self._warnings: Counter[str] | None = None
        self._markers: Counter[str] | None = None
        self._first_seen: tuple[float, int] | None = None

    def _read_on(self) -> float:
        """Returns when the file was last written."""
        if not self._path.exists() and self._path.with_name(STATE).exists():
            self._restart(None)
            return 0
        status = self._path.stat()
        if status.st_ino != self._inode or status.st_size < self._offset:
            self._restart(status.st_ino)
        self._unfinished = False
        with self._path.open("rb", buffering=1 << 20) as file:
            file.seek(self._offset)
            for line in file:
                ended = line.endswith(b"\n")
                if not self._add(line.removeprefix(BOM_UTF8), ended=ended):
                    self._unfinished = True
                    break
                self._offset += len(line)
                self._line += ended
        return status.st_mtime

    def _add(self, line: bytes, *, ended: bool) -> bool:
        """Count one line. Returns False for a last line that is not whole yet."""
        try:
            row = _read_row(line)
        except msgspec.ValidationError as error:
            raise self._unreadable(line, str(error)) from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            if not line.strip() or not (ended or "trailing characters" in str(error)):
                return not line.strip()
            raise self._unreadable(line, f"this is not JSON in UTF-8, one row to a line: {error}") from None
        count = row.usage.completion_tokens if row.completion_tokens is None and row.usage else row.completion_tokens
        if count is None:
            raise self._unreadable(line, "there is no completion_tokens or usage.completion_tokens")
        self._lengths[count] += 1
        self._add_details(row)
        return True

    def _add_details(self, row: _AnyRow) -> None:
        finish, ours = row.finish_reason, row.tokenkeep
        text: _Text = row
        if row.choices:
            with suppress(msgspec.DecodeError, IndexError):
                choice = _decode_choices(row.choices)[0]
                finish, text, ours = finish or choice.finish_reason, choice.message or row, ours or choice.tokenkeep
        self._finishes[str((finish.get("type") if isinstance(finish, dict) else finish) or "unknown")] += 1
        if given := [raw for raw in (text.reasoning, text.reasoning_content) if raw]:
            self._reasoning[any(map(_has_text, given))] += 1
        prompt = row.usage.prompt_tokens if row.prompt_tokens is None and row.usage else row.prompt_tokens
        if isinstance(prompt, int | float):
            self._prompts[int(prompt)] += 1
        if isinstance(row.end_reason, str):
            self._ends[row.end_reason] += 1
        if (codes := _warning_codes(ours)) is not None:
            self._warnings = self._warnings or Counter()
            self._warnings.update(codes)
        if isinstance(text.content, str):
            self._markers = self._markers or Counter()
            self._markers.update(set(_MARKER.findall(text.content)))

    def _unreadable(self, line: bytes, problem: str) -> CommandError:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            problem += f"; the keys found are: {', '.join(msgspec.json.decode(line, type=dict[str, Raw])) or 'none'}"
        return CommandError(f"{self._path}, line {self._line + 1}: {problem}")

    def _own_rate(self, tokens: int) -> float | None:
        """Another script's rate can be known only by watching."""
        if self._first_seen is None:
            self._first_seen = (time.monotonic(), tokens)
            return None
        return (tokens - self._first_seen[1]) / (time.monotonic() - self._first_seen[0])


def _read_row(line: bytes) -> _AnyRow:
    """Decode a row. NaN is handled only after a failure, since it is rare and searching for it is slow."""
    try:
        return _decode_row(line)
    except msgspec.DecodeError:
        return _decode_row(without_nan(line))


def _summary(lengths: Counter[int]) -> Lengths | None:
    if not lengths:
        return None
    values = sorted(lengths)
    ends = list(accumulate(lengths[value] for value in values))
    rows, total = ends[-1], sum(length * count for length, count in lengths.items())
    ranks = (rows - 1) // 2, rows // 2, (rows * 95 + 99) // 100 - 1
    low, high, p95 = (values[bisect_right(ends, rank)] for rank in ranks)
    return Lengths(total, total / rows, (low + high) / 2, p95, values[-1])


def _warning_codes(ours: Any) -> set[str] | None:
    """The warning codes in a row's `tokenkeep` field, which is an object in a reply and a JSON string in a dataset."""
    if ours is None:
        return None
    convert: Any = msgspec.json.decode if isinstance(ours, str) else msgspec.convert
    try:
        read = convert(ours, type=_Tokenkeep)
    except msgspec.DecodeError:
        return None
    return {warning.code for turn in (read, *read.turns) for warning in turn.warnings}


def _has_text(raw: Raw) -> bool:
    return len(raw) > 64 or bool(str(msgspec.json.decode(raw) or "").strip())


def _histogram(lengths: Counter[int]) -> list[tuple[int, int, int]]:
    if not lengths:
        return []
    low, high = min(lengths), max(lengths)
    width = (high - low) // _BINS + 1
    bins = [0] * ((high - low) // width + 1)
    for length, count in lengths.items():
        bins[(length - low) // width] += count
    return [(low + index * width, min(high, low + (index + 1) * width - 1), count) for index, count in enumerate(bins)]


def _count_lines(path: Path) -> int:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return sum(line.endswith(b"\n") for line in file)
    return 0
