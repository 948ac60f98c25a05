"""The `tokenkeep` command."""

import re
import sys
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..errors import CommandError
from ..terminal import printable
from .collect import collect
from .episodes import episodes
from .inspect import inspect
from .replay import replay
from .serve import serve
from .stats import stats

_NAME_WIDTH = 26
_PASSWORD = re.compile(r"(postgres(?:ql)?:/+(?!USER:)[^\s:/]*:)\S*@")  # of a store's URL, given where a file belongs


class _PlainHelp(TyperCommand):
    """Typer's tables cut the flags' names short at 80 columns."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            default = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or default, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=_NAME_WIDTH)


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in serve, collect, stats, episodes, replay, inspect:
    app.command(cls=_PlainHelp)(command)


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
        message = _PASSWORD.sub(r"\1***@", str(error))
        print("tokenkeep:", printable(message, keep="\n"), file=sys.stderr)
        sys.exit(2)
