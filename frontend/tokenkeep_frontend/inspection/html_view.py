"""A report as one page, with no script and nothing to fetch."""

import math

from jinja2 import Environment, PackageLoader

from ..terminal import printable
from . import text_view
from .episode import EpisodeReport
from .report import ReplyReport, Token


def page(report: ReplyReport | EpisodeReport) -> str:
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"printable": printable, "flowing": _flowing}
    template = environment.get_template("page.html" if isinstance(report, ReplyReport) else "episode.html")
    return template.render(report=report, words=text_view, shade=_shade)


def _flowing(text: str) -> str:
    """Newlines are tokens too, so they are shown as well as obeyed."""
    return printable(text, "\n").replace("\n", "↵\n")


def _shade(token: Token) -> str:
    """The less likely a token was, the stronger its colour."""
    probability = 1 if token.logprob is None else math.exp(min(token.logprob, 0))
    return f"{0.12 + 0.6 * (1 - probability):.2f}"
