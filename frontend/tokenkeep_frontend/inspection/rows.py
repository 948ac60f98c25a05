"""A row of `collect` or of an episode's export, as a reply with a choice for each stretch that is trained."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from tokenkeep.events import Span

from ..errors import CommandError
from . import wire
from .received import Received

Value = TypeVar("Value")


class _Key(Struct):
    sample_id: str | int | None = None


class _Row(_Key, kw_only=True):
    input_ids: list[int]
    loss_mask: list[Literal[0, 1]]
    logprobs: list[float | None] | None = None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float | None]] | None = None
    finish_reason: str | None = None
    reasoning: str | None = None
    content: str | None = None
    tool_calls: str = "[]"
    tokenkeep: str = "{}"


class _Turn(wire.Ours):
    tokens: tuple[int, int] | None = None
    finish_reason: str | None = None


class _Notes(wire.Ours):
    turns: list[_Turn] = msgspec.field(default_factory=list)


def is_row(document: dict[str, Any]) -> bool:
    return "input_ids" in document and "loss_mask" in document


def has_rows(path: Path) -> bool:
    """Only the first line is read, since a file of rows may be larger than memory."""
    if not path.is_file():  # a pipe can be read only once
        return False
    try:
        return is_row(msgspec.json.decode(next(_lines(path), (0, b""))[1], type=dict[str, msgspec.Raw]))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False


def find_row(path: Path, sample_id: str | None) -> tuple[dict[str, Any], str]:
    """The first row, or the first with this ID, and where it is."""
    for number, line in _lines(path):
        try:
            if sample_id is None or str(msgspec.json.decode(line, type=_Key).sample_id) == sample_id:
                return msgspec.json.decode(line, type=dict[str, Any]), f"{path}, line {number}"
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CommandError(f"{path}, line {number}: this is not a whole row: {error}") from None
    raise CommandError(f"{path} has no row with the sample_id {sample_id}")


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if data := line.removeprefix(BOM_UTF8).strip():
                    yield number, data
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None


def read_row(document: dict[str, Any], source: str) -> Received:
    try:
        row = msgspec.convert(document, _Row)
        notes = msgspec.json.decode(row.tokenkeep, type=_Notes)
        calls = msgspec.json.decode(row.tool_calls, type=list[wire.ToolCall])
    except msgspec.DecodeError as error:
        raise CommandError(f"{source}: this row cannot be read: {error}") from None
    if len(row.loss_mask) != len(row.input_ids):
        raise CommandError(f"{source}: loss_mask has {len(row.loss_mask)} values for {len(row.input_ids)} input_ids")
    if not (choices := list(_choices(row, notes.turns))):
        raise CommandError(f"{source}: no token of this row has loss 1")
    last = choices[-1]
    last.finish_reason = row.finish_reason or last.finish_reason
    if row.content is not None:
        last.message = wire.Message(row.content, reasoning=row.reasoning, tool_calls=calls)
        last.tokenkeep = notes
    received = Received([document], streamed=False)
    received.sample_id = "" if row.sample_id is None else str(row.sample_id)
    received.add(wire.Chunk(choices, wire.Usage(sum(row.loss_mask))))
    for choice in choices:
        received.choices[choice.index].has_message = choice.message is not None
    return received


def _choices(row: _Row, turns: list[_Turn]) -> Iterator[wire.Choice]:
    """The prompt of each is what was given since the one before."""
    stretches = list(_trained_stretches(row.loss_mask))
    entries, given = _entries(row), 0
    for index, stretch in enumerate(stretches):
        # Any logprobs too many go to the last, to be found there.
        count = len(entries) if stretch is stretches[-1] else len(stretch)
        own = [turn for turn in turns if turn.tokens and turn.tokens[0] in stretch]
        stop = own[0].stop if len(own) == 1 else None
        warnings = [warning for turn in own for warning in turn.warnings]
        yield wire.Choice(
            index,
            prompt_token_ids=row.input_ids[given : stretch.start],
            token_ids=row.input_ids[stretch.start : stretch.stop],
            logprobs=wire.Logprobs(entries[:count]) if row.logprobs else None,
            finish_reason=own[-1].finish_reason if own else None,
            tokenkeep=wire.Ours(_spans(own) or None, stop, warnings),
        )
        entries, given = entries[count:], stretch.stop


def _trained_stretches(loss_mask: list[Literal[0, 1]]) -> Iterator[range]:
    start = 0
    for loss, run in groupby(loss_mask):
        end = start + len(list(run))
        if loss:
            yield range(start, end)
        start = end


def _entries(row: _Row) -> list[wire.Entry | None]:
    def trained(column: list[Value] | None) -> list[Value]:
        """An episode's columns have a value for every token, and those of `collect` for each with loss 1."""
        if column and len(column) == len(row.loss_mask):
            return [value for value, loss in zip(column, row.loss_mask, strict=True) if loss]
        return column or []

    entries = [wire.Entry(logprob=logprob) for logprob in trained(row.logprobs)]
    for entry, ids, logprobs in zip(entries, trained(row.top_token_ids), trained(row.top_logprobs), strict=False):
        entry.top_logprobs = [wire.Entry(None, token, logprob) for token, logprob in zip_longest(ids, logprobs)]
    return list(entries)


def _spans(turns: list[_Turn]) -> list[Span]:
    """Those of turns that follow one another, counted from the start of the first."""
    spans, tokens, size = [], 0, 0
    for span in (span for turn in turns for span in turn.spans or ()):
        ends = tokens + span.tokens[1] - span.tokens[0], size + span.bytes[1] - span.bytes[0]
        spans.append(Span(span.kind, (tokens, ends[0]), (size, ends[1]), span.index))
        tokens, size = ends
    return spans
