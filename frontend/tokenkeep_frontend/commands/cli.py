"""The `tokenkeep` command."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from ..errors import CommandError
from ..terminal import printable
from .collect import collect
from .episodes import episodes
from .help import PlainHelp
from .inspect import inspect
from .replay import replay
from .serve import serve
from .stats import stats

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in serve, collect, stats, episodes, replay, inspect:
    app.command(cls=PlainHelp)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tokenkeep", version("tokenkeep"))
        raise typer.Exit


@app.callback()
def _tokenkeep(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Between SGLang and OpenAI clients, keeping every token ID and logprob."""


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # models' text and JSON, whatever the locale
    try:
        app()
    except CommandError as error:
        print("tokenkeep:", printable(str(error), keep="\n"), file=sys.stderr)
        sys.exit(2)
