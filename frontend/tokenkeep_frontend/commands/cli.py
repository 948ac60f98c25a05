"""The `tokenkeep` command. It imports only the command that is run, so that none waits for the others' imports."""

import gc
import os
import re
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ..errors import CommandError
from ..terminal import printable

# Each command is a function in the file of the same name.
_COMMANDS = {
    "serve": "Serve OpenAI's and Anthropic's APIs, with every token kept.",
    "collect": "Generate training rows, or resume an earlier run.",
    "stats": "Show how far each dataset has got, and what is in it.",
    "episodes": "Look into a store of episodes, export it, or copy it.",
    "replay": "Print the reply that saved tokens give.",
    "inspect": "Show a reply, a row or an episode, token by token.",
}
_NAME_WIDTH = 26
# Finds the password in a store's URL. An error may quote a URL that was given where a file belongs.
_PASSWORD = re.compile(r"(postgres(?:ql)?:/+(?!USER:)[^\s:/]*:)\S*@")


class _PlainHelp(TyperCommand):
    """Prints help as plain lists, since Typer's tables cut the flags' names short at 80 columns."""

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


class _Commands(TyperGroup):
    """Holds only the commands' names and summaries, until one is chosen."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, summary in _COMMANDS.items():
            self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        chosen = typer.Typer(add_completion=False, rich_markup_mode=None)
        chosen.command(cls=_PlainHelp)(_import_command(str(name)))
        return name, typer.main.get_command(chosen), rest


def _import_command(name: str) -> Any:
    """Import a command with the garbage collector off. Modules live as long as the process, so a search is wasted."""
    gc.disable()
    module = import_module(f"{__package__}.{name}")
    gc.freeze()
    gc.enable()
    return getattr(module, name)


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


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
    # NumPy starts a thread for each core, and each would spin for a while, waiting for work that we never have.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        app()
    except CommandError as error:
        message = _PASSWORD.sub(r"\1***@", str(error))
        print("tokenkeep:", printable(message, keep="\n"), file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # or Python would search every object for garbage on its way out
