"""Numbers and names, as the terminal and the page both spell them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from ..terminal import printable

_ISSUED_ID = re.compile("(ep~[0-9a-f]{10})[0-9a-f]{22}")
_LONGEST_NAME = 40
_MOST_NAMES = 6


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(part: int, whole: int) -> str:
    """It is 0% only for none, and 100% only for all."""
    if 0 < part * 100 < whole:
        return "<1%"
    if 0 < (whole - part) * 100 < whole:
        return ">99%"
    return f"{part / max(whole, 1):.0%}"


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:.4g}"  # the sum turns -0.0 into 0.0


def moment(seconds: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(pattern)


def name(text: str, longest: int = _LONGEST_NAME) -> str:
    """Other people's text, made printable. A long one loses its middle, since checkpoints' paths differ at the end."""
    text = printable(text) or '""'
    if len(text) <= longest:
        return text
    return f"{text[: longest // 3]}…{text[longest // 3 + 1 - longest :]}"


def short_id(episode_id: str) -> str:
    """An ID that a server issued is random, so its start is enough for `inspect --episode`."""
    issued = _ISSUED_ID.fullmatch(episode_id)
    return issued[1] if issued else printable(episode_id)


def counted(names: Iterable[str]) -> str:
    """As in "3 resampled, 1 tools_changed"."""
    counts = Counter(names).most_common()
    parts = [f"{count:,} {name(each)}" for each, count in counts[:_MOST_NAMES]]
    if others := sum(count for _, count in counts[_MOST_NAMES:]):
        parts.append(plural(others, "other"))
    return ", ".join(parts)


def in_columns(rows: list[list[str]], sides: str) -> Iterator[str]:
    """The lines of a table in the terminal. `sides` has `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)]
        yield "  ".join(cells).rstrip()
