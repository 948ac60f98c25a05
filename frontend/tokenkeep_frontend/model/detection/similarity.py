"""Choosing among parsers that all read the samples back."""

from collections.abc import Iterable

from tokenkeep.declarations import Calls, Tags
from tokenkeep.families import REASONING_FORMATS
from tokenkeep.formats import Format

from .turns import PLAIN_CALLS, Turn

_PLAIN_DETECTOR = "qwen3"
"""SGLang's detector for `<think>` that assumes nothing of the family."""


def likeness(format: Format, turns: Iterable[Turn]) -> int:
    """How much of a format is written just so. Readers let white space pass, but a forced call needs the model's."""
    text = "".join(turn.prompt + turn.output for turn in turns)
    parts = [marker.decode() for marker in format.markers]
    if format.calls:
        parts += _spelled(format.calls)
    return sum(len(part) if part in text else -len(part) for part in parts)


def _spelled(calls: Calls) -> list[str]:
    name, arguments = PLAIN_CALLS[0]
    layouts = [calls.section_open, calls.tail, calls.section_close, calls.head]
    if not calls.body.holds_name:
        layouts.append((name, *calls.separator))
    if isinstance(calls.body, Tags):
        layouts += [(*calls.body.before_key, min(arguments)), calls.body.before_value, calls.body.after_value]
    return ["".join(layout) for layout in layouts]


def alias_for(reasoning: str | None, calls: str | None) -> str | None:
    """A declaration's names are all one to our parsers, but each is another detector to SGLang's."""
    if reasoning not in REASONING_FORMATS:
        return reasoning
    alike = [name for name, declared in REASONING_FORMATS.items() if declared == REASONING_FORMATS[reasoning]]
    return next(name for name in (calls, _PLAIN_DETECTOR, reasoning) if name in alike)
