"""Pages that are one file each, with no script and nothing to fetch. Their templates extend `frame.html`."""

import math
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..files import write_file
from ..terminal import printable


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fills in a template of this folder.

    Every value is escaped as HTML. The filter `printable` also spells out control and other invisible characters.
    """
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "flowing": _flowing, "shade": _shade}
    write_file(path, environment.get_template(template).render(values).encode())


def _flowing(text: str) -> str:
    """Newlines are tokens too, so they are shown as well as obeyed."""
    return printable(text, "\n").replace("\n", "↵\n")


def _shade(logprob: float | None) -> str:
    """The less likely a token was, the stronger its colour."""
    probability = 1 if logprob is None else math.exp(min(logprob, 0))
    return f"{0.12 + 0.45 * (1 - probability):.2f}"
