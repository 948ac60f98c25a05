"""Whatever `datasets` loads by name."""

from collections.abc import Iterator

from ...errors import CommandError
from .records import Record, from_extra, table_record

PREFIX = "hf:"
USAGE = "hf:NAME[:SUBSET]:SPLIT"


def hub_parts(given: str) -> tuple[str, str | None, str]:
    """The name, the subset and the split."""
    parts = given.removeprefix(PREFIX).split(":")
    if len(parts) > 3 or not all(parts) or parts[0].startswith("//"):
        raise CommandError(f"{given} is not of the form {USAGE}, such as hf:openai/gsm8k:main:train")
    name, *rest = parts
    return name, rest[0] if len(rest) == 2 else None, rest[-1] if rest else "train"


def hub_records(given: str, *, streaming: bool) -> Iterator[Record]:
    """Streaming fetches only what is read. Otherwise the split is downloaded, and is in the cache for a resume."""
    name, subset, split = hub_parts(given)
    datasets = from_extra("datasets", given)
    try:
        loaded = datasets.load_dataset(name, subset, split=split, streaming=streaming)
        rows = loaded if streaming else loaded.to_iterable_dataset()
        for number, row in enumerate(rows.decode(False) if rows.features else rows, 1):
            yield table_record(row, number)
    except Exception as error:  # its errors, and those of the libraries under it, have no other base in common
        raise CommandError(f"cannot load {given} (as {USAGE}): {error.__cause__ or error}") from None
