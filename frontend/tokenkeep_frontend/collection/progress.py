"""Counts, rates and durations, as `collect` and `stats` both work them out and write them."""

import re
from decimal import Decimal

from .files import DatasetState

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}


def parse_count(text: str) -> int:
    """Parse a count such as 10M, 2.5k or 1_000."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmbg]?)", text.strip().lower().replace("_", ""))
    count = Decimal(found[1]) * _UNITS[found[2]] if found else Decimal(0)
    if count < 1 or count % 1:
        raise ValueError(f"{text!r} is not a whole number of tokens, such as 500000, 500k or 10M")
    return int(count)


def rate_and_time_left(
    state: DatasetState, rows: int, failed: int, tokens: int, now: float
) -> tuple[float | None, float | None]:
    """Tokens a second in the latest run, and seconds to the cap or the last sample. None where it is not known."""
    remaining = max(0, state.samples - rows - failed)
    finished = not remaining or (state.cap is not None and tokens >= state.cap)
    if state.started is None or tokens <= state.tokens_before or now <= state.started:
        return None, 0 if finished else None
    rate = (tokens - state.tokens_before) / (now - state.started)
    to_come = min(remaining * tokens / rows, float("inf") if state.cap is None else state.cap - tokens)
    return rate, max(0, to_come) / rate


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours:
        return f"{hours}h{minutes % 60:02}m"
    if minutes:
        return f"{minutes}m{int(seconds % 60):02}s"
    return f"{int(seconds)}s"


def progress(samples: int | None, cap: int | None, rows: int, failed: int | None, tokens: int) -> str:
    of_samples = f" of {samples:,}" if samples else ""
    of_cap = f" of {cap:,} ({tokens / cap:.0%})" if cap else ""
    failures = "?" if failed is None else f"{failed:,}"
    return f"{rows:,}{of_samples} samples done, {failures} failed, {tokens:,}{of_cap} tokens"


def pace(rate: float | None, seconds_left: float | None) -> str:
    return f"{'?' if rate is None else f'{rate:,.0f}'} tokens/s, {duration(seconds_left)} left"
