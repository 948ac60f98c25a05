"""The files in a dataset's folder. All but the rows are hidden, since `datasets` would load any other with them."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import CommandError

FORMAT = 2
ROWS = "raw_responses.jsonl"
REFUSED = ".refused.log"
OUTDATED = ".outdated.log"
STATE = ".collect.state"
CARD = ".huggingface.yaml"

ENGINE_FLAGS = "engine's flags"
"""The setting that is null, or absent, for rows that were made without following any."""
REPAIRS = "repairs"
"""The setting that is absent for rows that were made before there were any."""
ESCAPING = "escape_special_tokens"
"""The setting that was true or false before there was a default between the two."""


class Refusal(Struct, omit_defaults=True):
    sample: int
    sample_id: str
    line: int
    status: int
    """Below 500, the sample is at fault. Otherwise the engine was, and the next run tries again."""
    message: str
    choice: int = 0
    digest: str = ""
    """Of the sample. Format 1 has none."""


class State(Struct, kw_only=True):
    format: int = FORMAT
    settings: dict[str, Any]
    """What a resumed run must have the same."""
    samples: int
    """The rows to make."""
    cap: int | None
    started: float | None = None
    """When the latest run reached this dataset, and how many tokens that had by then."""
    tokens_before: int = 0
    input: str | None = None
    """Where it was last read from."""
    read: int | None = None
    """How many of the input's samples that run read."""
    in_flight: int | None = None
    """The most samples that the latest run can have left unfinished."""
    kept_as_json: list[str] = []
    """The kept columns that the rows have as JSON text."""


def read_state(folder: Path) -> State | None:
    path = folder / STATE
    try:
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        if fields.get("format") not in (1, FORMAT):
            raise CommandError(f"{path} has format {fields.get('format')!r}, and this tokenkeep reads 1 and {FORMAT}")
        return msgspec.convert(fields, State)
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise CommandError(f"cannot read {path}: {error}") from None


def has_rows(folder: Path) -> bool:
    return (folder / ROWS).exists() and (folder / ROWS).stat().st_size > 0
