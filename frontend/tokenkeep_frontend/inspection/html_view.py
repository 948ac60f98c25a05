"""A report as one page, with no script and nothing to fetch."""

import math
from importlib.resources import files

from jinja2 import Environment

from ..terminal import printable
from .report import Report, Token
from .text_view import cells, summary


def page(report: Report) -> str:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(report=report, summary=summary, cells=cells, shade=_shade)


def _shade(token: Token) -> str:
    """The less likely a token was, the stronger its colour."""
    probability = 1 if token.logprob is None else math.exp(min(token.logprob, 0))
    return f"{0.12 + 0.6 * (1 - probability):.2f}"
