"""A row of `collect` or of an episode's export, as a reply with a choice for each turn that is trained.

A row of `collect` has `output_ids`: its logprobs are for those alone, and its spans count from their turn's start.
In any other row, both go by `input_ids`.
"""

from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import compress, pairwise, zip_longest
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..errors import CommandError, or_fail
from . import wire
from .received import Received

_NOT_JSON = msgspec.DecodeError, UnicodeError, RecursionError


class _RowId(Struct):
    sample_id: str | int | None = None


class _Row(_RowId, kw_only=True):
    input_ids: list[int]
    loss_mask: list[Literal[0, 1]]
    output_ids: list[int] | None = None
    logprobs: list[float | None] | None = None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float | None]] | None = None
    role: Any = None
    agent: Any = None
    finish_reason: str | None = None
    reasoning: str | None = None
    content: str | None = None
    tool_calls: str = "[]"
    tokenkeep: str = "{}"


class _TurnNotes(wire.TokenkeepObject):
    tokens: tuple[int, int] | None = None
    finish_reason: str | None = None


class _Notes(wire.TokenkeepObject):
    turns: list[_TurnNotes] = msgspec.field(default_factory=list)


def is_row(document: dict[str, Any]) -> bool:
    return "input_ids" in document and "loss_mask" in document


def has_rows(path: Path) -> bool:
    """Only the first line is read, since a file of rows may be larger than memory."""
    if not path.is_file():  # a pipe can be read only once
        return False
    try:
        return is_row(msgspec.json.decode(next(_lines(path), (0, b""))[1], type=dict[str, msgspec.Raw]))
    except _NOT_JSON:
        return False


def find_row(path: Path, sample_id: str | None) -> tuple[dict[str, Any], str]:
    """The first row, or the first with this ID, and where it is."""
    for number, line in _lines(path):
        with or_fail(f"{path}, line {number}: this is not a whole row", _NOT_JSON):
            if sample_id is None or str(msgspec.json.decode(line, type=_RowId).sample_id) == sample_id:
                return msgspec.json.decode(line, type=dict[str, Any]), f"{path}, line {number}"
    raise CommandError(f"{path} has no row with the sample_id {sample_id}")


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with or_fail(f"cannot read {path}"), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if data := line.removeprefix(BOM_UTF8).strip():
                yield number, data


def read_row(document: dict[str, Any], source: str) -> Received:
    with or_fail(f"{source}: this row cannot be read", (msgspec.DecodeError, ValueError)):
        row = msgspec.convert(document, _Row)
        notes = msgspec.json.decode(row.tokenkeep, type=_Notes)
        calls = msgspec.json.decode(row.tool_calls, type=list[wire.ToolCall])
        choices = _choices(row, notes)
    last = choices[-1]
    last.finish_reason = row.finish_reason or last.finish_reason
    if row.content is not None:
        last.message = wire.ChunkMessage(row.content, reasoning=row.reasoning, tool_calls=calls)
        last.tokenkeep = notes
    received = Received([document], streamed=False)
    received.sample_id = "" if row.sample_id is None else str(row.sample_id)
    received.role = " ".join(each for each in (row.role, row.agent) if each and isinstance(each, str)) or None
    received.add(wire.Chunk(choices, wire.ChunkUsage(sum(row.loss_mask))))
    for choice in choices:
        received.choices[choice.index].has_message = choice.message is not None
    return received


def _choices(row: _Row, notes: _Notes) -> list[wire.ChunkChoice]:
    """The loss mask says what is trained, and the notes where one turn ends and the next begins."""
    ids, mask = row.input_ids, row.loss_mask
    if len(mask) != len(ids):
        raise ValueError(f"loss_mask has {len(mask)} values for {len(ids)} input_ids")
    if 1 not in mask:
        raise ValueError("no token has loss 1")
    columns = _sampled_columns(row)
    described = {turn.tokens[0]: turn for turn in notes.turns if turn.tokens}
    edges = [at for at in range(1, len(mask)) if mask[at] != mask[at - 1] or at in described]
    ranges = [(start, end) for start, end in pairwise([0, *edges, len(mask)]) if mask[start]]
    choices, position, taken = [], 0, 0
    for index, (start, end) in enumerate(ranges):
        own, count = described.get(start, _TurnNotes()), end - start
        # Any surplus values go to the last turn, where they are reported as a finding.
        part = slice(taken, None if end == ranges[-1][1] else taken + count)
        offset = start if row.output_ids is None else 0
        spans = [replace(span, tokens=(span.tokens[0] - offset, span.tokens[1] - offset)) for span in own.spans or ()]
        choice = wire.ChunkChoice(
            index,
            prompt_token_ids=ids[position:start],
            token_ids=ids[start:end],
            logprobs=_logprobs({name: values[part] for name, values in columns.items()}),
            finish_reason=own.finish_reason,
            tokenkeep=wire.TokenkeepObject(spans or None, own.stop, own.warnings),
        )
        choices.append(choice)
        position, taken = end, taken + count
    return choices


def _sampled_columns(row: _Row) -> dict[str, list[Any]]:
    columns = {name: getattr(row, name) for name in ("logprobs", "top_token_ids", "top_logprobs") if getattr(row, name)}
    if row.output_ids is None:
        for name, values in columns.items():
            if len(values) != len(row.input_ids):
                raise ValueError(f"it has no output_ids, and {len(values)} {name} for {len(row.input_ids)} input_ids")
            columns[name] = list(compress(values, row.loss_mask))
    return columns


def _logprobs(columns: dict[str, list[Any]]) -> wire.Logprobs | None:
    if "logprobs" not in columns:
        return None
    entries = [wire.Entry(logprob=logprob) for logprob in columns["logprobs"]]
    alternatives = zip(entries, columns.get("top_token_ids", ()), columns.get("top_logprobs", ()), strict=False)
    for entry, ids, logprobs in alternatives:
        entry.top_logprobs = [wire.Entry(None, token, logprob) for token, logprob in zip_longest(ids, logprobs)]
    return wire.Logprobs(list(entries))
