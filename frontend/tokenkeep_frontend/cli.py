"""The `tokenkeep` command."""

import sys

import typer

from .commands.serve import serve
from .errors import CommandError
from .terminal import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)


@app.callback()
def _tokenkeep() -> None:
    """Between SGLang and OpenAI clients, keeping every token ID and logprob."""


def main() -> None:
    try:
        app()
    except CommandError as error:
        print("tokenkeep:", printable(str(error), keep="\n"), file=sys.stderr)
        sys.exit(2)
