"""Gives each input a name of its own, and the same one in every run."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ..errors import CommandError
from .files import STATE, read_state
from .reading.inputs import Input
from .task import Shard


def names_of(inputs: list[Input], out: Path | None, shard: Shard) -> list[str]:
    for identity, count in Counter(each.identity for each in inputs).items():
        if count > 1:
            raise CommandError(f"{identity} is given {count} times")
    earlier = _earlier_names(out, shard) if out else {}
    names = []
    for each in inputs:
        namesakes = [other for other in inputs if other.name == each.name]
        name = earlier.get(each.identity, "")
        # A shard's folder is no place for the whole dataset.
        if name not in (each.name, *_longer_names(each)):
            name = each.name if len(namesakes) == 1 else _distinct_name(each, namesakes)
        names.append(name)
    for name, count in Counter(names).items():
        if count > 1:
            raise CommandError(f"{count} inputs would share the folder {name}: rename one")
    return names


def _earlier_names(out: Path, shard: Shard) -> dict[str, str]:
    names: dict[str, str] = {}
    for path in sorted(out.glob(f"*{shard.suffix}/{STATE}"), key=lambda path: len(path.parent.name)):
        with suppress(CommandError):  # it is reported if its dataset is resumed
            if (state := read_state(path.parent)) and state.input:
                names.setdefault(state.input, path.parent.name.removesuffix(shard.suffix))
    return names


def _longer_names(input: Input) -> list[str]:
    """The ends of its path, from the shortest."""
    parts = input.identity.replace(":", os.sep).replace(".", "-").strip(os.sep).split(os.sep)
    return ["-".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _distinct_name(input: Input, namesakes: list[Input]) -> str:
    taken = {name for other in namesakes if other is not input for name in (other.name, *_longer_names(other))}
    return next((name for name in _longer_names(input) if name not in taken), input.name)
