"""The flags of this part."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .rows import ROWS, SLOW, TEMPLATES

_ROWS = (*ROWS, "memory")


@dataclass(frozen=True)
class Options:
    rows: Sequence[str] = _ROWS
    without: Sequence[str] = ()
    templates: dict[str, Path] = field(default_factory=dict)
    slow_tokenizer: Path | None = None

    def missing_flag(self, model: str) -> str | None:
        if model in TEMPLATES and model not in self.templates:
            return f"--template {model}=FILE"
        if model == SLOW and not self.slow_tokenizer:
            return "--slow-tokenizer FOLDER"
        return None


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--without", nargs="+", choices=("dynamo", "smg"), default=[], help="leave these peers out")
    add = parser.add_argument_group("the prompts part").add_argument
    add("--rows", nargs="+", choices=_ROWS, default=_ROWS, metavar="ROW", help=", ".join(_ROWS))
    names = ", ".join(TEMPLATES)
    add("--template", action="append", type=_template, default=[], metavar="NAME=FILE", help=f"for each of {names}")
    add("--slow-tokenizer", type=_folder, metavar="FOLDER", help="one that fastokens does not fit, such as Phi-3's")


def read_flags(arguments: argparse.Namespace) -> Options:
    return Options(arguments.rows, arguments.without, dict(arguments.template), arguments.slow_tokenizer)


def _template(value: str) -> tuple[str, Path]:
    name, _, file = value.partition("=")
    if name not in TEMPLATES:
        raise argparse.ArgumentTypeError(f"expected NAME=FILE, where NAME is one of {', '.join(TEMPLATES)}")
    if not Path(file).is_file():
        raise argparse.ArgumentTypeError(f"{file!r} is not a file")
    return name, Path(file)


def _folder(value: str) -> Path:
    if not Path(value, "tokenizer.json").is_file():
        raise argparse.ArgumentTypeError(f"{value!r} has no tokenizer.json")
    return Path(value)
