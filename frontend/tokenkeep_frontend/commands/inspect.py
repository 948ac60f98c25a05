"""`tokenkeep inspect`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.json import encode

from tokenkeep.recording import Recording

from ..api.chat import ChatReply
from ..api.choices import View
from ..api.openai import OPENAI
from ..engines.recorded import RecordedEngine, recorded_failure
from ..errors import CommandError
from ..files import is_recording, parse_saved, read_text
from ..inspection.received import Received
from ..inspection.report import report_on
from ..recordings.replay import load_recording, play, recorded_plan
from ..terminal import printable_json
from .flags import json_object

_PROMPT = "Answer with one emoji and three words: what goes with tea?"


def inspect(
    file: Annotated[Path | None, typer.Argument(help="A recording, or a saved chat reply or stream.")] = None,
    url: Annotated[str | None, typer.Option(help="Ask this server, in place of reading a file.")] = None,
    prompt: Annotated[str | None, typer.Option(help="With --url: the user's message.")] = None,
    model: Annotated[str | None, typer.Option(help="With --url. Default: the first that the server lists.")] = None,
    no_stream: Annotated[bool, typer.Option("--no-stream", help="With --url: ask for one JSON reply.")] = False,
    fields: Annotated[str | None, typer.Option(help="With --url: more of the request, as a JSON object.")] = None,
    api_key: Annotated[str | None, typer.Option(help="With --url: the server's key.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a self-contained page here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Lay out what a server sent. Exits 1 if there are findings, and 2 if the reply cannot be read."""
    pieces: dict[int, bytes] = {}
    if url and not file:
        from ..inspection.fetching import fetch

        messages = [{"role": "user", "content": prompt or _PROMPT}]
        body: dict[str, Any] = {"model": model, "messages": messages, "max_tokens": 256, "stream": not no_stream}
        body |= json_object("--fields", fields)
        source, text, asked = url.rpartition("@")[2], fetch(url, api_key, body), body.get("logprobs", True)
    elif file and not any((url, prompt, model, no_stream, fields, api_key)):
        source, text, asked = str(file), read_text(file), False
        if is_recording(text):
            recording = load_recording(file)
            text, pieces = _as_chat_stream(recording), recording.vocabulary.pieces
    else:
        raise CommandError("give either a file, or --url and the options that go with it")
    report = report_on(Received(parse_saved(text, source), source), source, pieces, logprobs_asked=asked)
    if html:
        from ..inspection.html_view import page

        try:
            html.write_text(page(report), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {html}: {error.strerror}") from None
    if as_json:
        print(printable_json(msgspec.json.format(encode(report))))
    else:
        from ..inspection.text_view import show

        show(report)
    raise typer.Exit(1 if report.findings else 0)


def _as_chat_stream(recording: Recording) -> str:
    """A recording of any route, as the chat stream that shows the most of it."""
    if not recording.prompts:
        return OPENAI.error_body(recorded_failure(recording)).decode()
    _, plan = recorded_plan(recording, recording.request.body)
    plan = replace(plan, ask=msgspec.structs.replace(plan.ask, stream=True))
    view = View(token_ids=True, prompt_ids=True, usage_at_end=True)
    return play(plan, RecordedEngine(recording), partial(ChatReply, view=view), OPENAI)[0].decode()
