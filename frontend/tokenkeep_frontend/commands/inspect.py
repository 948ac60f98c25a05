"""`tokenkeep inspect`.

What only one kind of source needs is imported where it is read, since imports are most of the time that a row takes.
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.json import encode

from ..errors import CommandError
from ..files import is_recording, parse_saved, read_text
from ..inspection import text_view
from ..inspection.received import Received, look_up_in_model
from ..inspection.report import report_on
from ..inspection.rows import find_row, has_rows, is_row, read_row
from ..terminal import printable_json
from .flags import json_object

_PROMPT = "Answer with one emoji and three words: what goes with tea?"
_MODEL_HELP = "For a file, the tokenizer that shows IDs as text. For --url, the model to ask. Default: its first."
_SERVER, _FILE, _MODEL, _OUTPUT = "Asking a server", "Choosing from a file", "Model", "Output"


def _option(name: str, metavar: str | None, panel: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, rich_help_panel=panel, help=help)


def inspect(
    location: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A saved reply or stream, a recording, rows, or a store of episodes."),
    ] = None,
    url: Annotated[
        str | None, _option("--url", "URL", _SERVER, "The server, for chat; or a route such as /v1/responses.")
    ] = None,
    prompt: Annotated[str | None, _option("--prompt", "TEXT", _SERVER, "The user's message.")] = None,
    fields: Annotated[
        str | None, _option("--fields", "JSON", _SERVER, """More of the request, such as '{"top_logprobs": 5}'.""")
    ] = None,
    no_stream: Annotated[bool, _option("--no-stream", None, _SERVER, "Ask for one JSON reply.")] = False,
    api_key: Annotated[str | None, _option("--api-key", "KEY", _SERVER, "The server's key.")] = None,
    save: Annotated[Path | None, _option("--save", "FILE", _SERVER, "Also write the reply here, as it came.")] = None,
    sample: Annotated[str | None, _option("--sample", "ID", _FILE, "The row to show. Default: the first.")] = None,
    episode: Annotated[
        str | None, _option("--episode", "ID", _FILE, "The episode to show, from a store. The start of its ID will do.")
    ] = None,
    turn: Annotated[int | None, _option("--turn", "N", _FILE, "Show only this turn of the episode, unfolded.")] = None,
    model: Annotated[str | None, _option("--model", "NAME", _MODEL, _MODEL_HELP)] = None,
    trust_remote_code: Annotated[
        bool, _option("--trust-remote-code", None, _MODEL, "Run a tokenizer that is Python code.")
    ] = False,
    html: Annotated[Path | None, _option("--html", "FILE", _OUTPUT, "Also write a self-contained page here.")] = None,
    as_json: Annotated[bool, _option("--json", None, _OUTPUT, "Print JSON, for scripts.")] = False,
) -> None:
    """Show what a server sent and what it lost, or what an episode trains and why it branched.

    Exits 1 if there are findings, and 2 if the reply cannot be read.
    """
    file = Path(location) if location else None
    if save or html:
        _check_outputs(file, save, html)
    if url and not (file or episode or sample or trust_remote_code) and turn is None:
        source = url.rpartition("@")[2]
        from ..inspection.fetching import ServerClient

        more = json_object("--fields", fields)
        server = ServerClient(url, api_key, model or more.get("model"))
        received = server.ask(server.request(prompt or _PROMPT, more, stream=not no_stream), source, save)
    elif not (location and file) or any((url, prompt, no_stream, fields, api_key, save)):
        raise CommandError("give either a file, or --url and the options that go with it")
    elif episode or _is_store(location):
        if sample or model:
            raise CommandError("--sample and --model do not apply to a store of episodes")
        _inspect_episode(location, episode or "", turn, html, as_json=as_json)
        return
    elif turn is not None:
        raise CommandError(f"--turn is for an episode, and {file} is not a store of episodes")
    else:
        received, source = _read(file, sample)
        if model:
            look_up_in_model(received, model, trust_remote_code=trust_remote_code)
    report = report_on(received, source)
    if html:
        _write_page(html, "page.html", report=report, words=text_view)
    if as_json:
        print(printable_json(msgspec.json.format(encode(report))))
    else:
        text_view.show(report)
    raise typer.Exit(1 if report.findings else 0)


def _is_store(location: str) -> bool:
    if has_rows(Path(location)):
        return False
    from ..episodes.opening import is_url
    from ..episodes.sql.sqlite.file import is_database

    return is_url(location) or is_database(Path(location))


def _read(file: Path, sample: str | None) -> tuple[Received, str]:
    if has_rows(file):
        row, source = find_row(file, sample)
        return read_row(row, source), source
    source, text = str(file), read_text(file)
    if sample is not None:
        raise CommandError(f"--sample chooses among rows, one to a line, and {file} does not begin with one")
    if is_recording(text):
        from ..inspection.recorded import read_recording
        from ..recordings.replay import load_recording

        return read_recording(load_recording(file), source), source
    saved = parse_saved(text, source)
    if is_row(saved.documents[0]):
        return read_row(saved.documents[0], source), source
    from ..inspection.replies import read_reply

    return read_reply(saved, source), source


def _inspect_episode(location: str, id_prefix: str, turn: int | None, html: Path | None, *, as_json: bool) -> None:
    from ..episodes.as_json import episode_as_json
    from ..inspection.episode.reading import read_episode
    from ..inspection.episode.report import report_on_episode
    from ..inspection.episode.terminal_view import show_episode, show_turn
    from ..pacing.pieces import pieces_of

    if turn is not None and (html or as_json):
        raise CommandError("--turn is for the terminal: --html and --json have every turn")
    episode = read_episode(location, id_prefix)
    if turn is not None and not 1 <= turn <= len(episode.tree.turns):
        raise CommandError(
            f"there is no turn {turn}: turns count from 1, and this episode has {len(episode.tree.turns)}"
        )
    if html or not as_json:
        report = report_on_episode(episode, whole_turn=turn)
    if html:
        _write_page(html, "episode.html", report=report)
    if as_json:
        print(printable_json(b"".join(pieces_of(episode_as_json(episode.tree)))))
    elif turn is None:
        show_episode(report)
    else:
        show_turn(report.turns[turn - 1])


def _check_outputs(file: Path | None, save: Path | None, html: Path | None) -> None:
    from ..episodes.sql.sqlite.file import is_database

    for flag, path in ("--save", save), ("--html", html):
        if path and is_database(path):
            raise CommandError(f"{flag} would replace {path}, which is a database")
    if html and html.resolve() in [path.resolve() for path in (file, save) if path]:
        raise CommandError(f"--html would replace {html}, which holds what is inspected")


def _write_page(html: Path, template: str, **values: Any) -> None:
    from ..inspection.html_view import write_page

    write_page(html, template, **values)
