"""The files in a dataset's folder. All but the rows are hidden, since `datasets` would load any other with them."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import CommandError

FORMAT = 1
ROWS = "raw_responses.jsonl"
REFUSED = ".refused.log"
STATE = ".collect.state"

ENGINE_FLAGS = "engine's flags"
"""The setting that is null, or absent, for rows that were made without following any."""


class Row(Struct, kw_only=True, omit_defaults=True):
    sample_id: str
    input_ids: list[int]
    loss_mask: list[int]
    output_ids: list[int]
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str
    reasoning: str
    content: str
    logprobs: list[float] | None = None
    tool_calls: str
    tokenkeep: str


class Refusal(Struct):
    sample: int
    sample_id: str
    line: int
    status: int
    """Below 500, the sample is at fault. Otherwise the engine was, and the next run tries again."""
    message: str


class State(Struct, kw_only=True):
    format: int = FORMAT
    settings: dict[str, Any]
    """What a resumed run must have the same."""
    samples: int
    cap: int | None
    started: float | None = None
    """When the latest run reached this dataset, and how far that had got by then."""
    rows_before: int = 0
    tokens_before: int = 0


def read_state(folder: Path) -> State | None:
    path = folder / STATE
    try:
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        if fields.get("format") != FORMAT:
            raise CommandError(f"{path} has format {fields.get('format')!r}, and this tokenkeep reads format {FORMAT}")
        return msgspec.convert(fields, State)
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise CommandError(f"cannot read {path}: {error}") from None
