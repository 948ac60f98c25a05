"""`tokenkeep replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from tokenkeep.options import MarkerMode, ParserPath
from tokenkeep.recording import Recording

from ..api.conventions import OPENAI
from ..api.dialect import Request
from ..api.dialects import DIALECTS
from ..api.narrowing import narrowed
from ..engines.recorded import RecordedEngine
from ..errors import ApiError, CommandError, or_fail
from ..files import is_recording, parse_saved, read_text
from ..generation.plan import Plan
from ..model.imports import prepare_imports
from ..recordings.replay import load_recording, play, recorded_plan
from ..settings import ModelSettings
from ..terminal import printable_json
from . import flags

_PARSING = ("reasoning_parser", "tool_call_parser", "parser_path", "markers", "repairs")


def replay(
    file: Annotated[Path, typer.Argument(help="A recording or, with --model, a capture of SGLang's /generate.")],
    stream: Annotated[bool, typer.Option("--stream", help="Print the events.")] = False,
    step: Annotated[int | None, typer.Option(help="Regroup the tokens, this many to a step.", min=1)] = None,
    model: Annotated[str | None, typer.Option(help="Name or folder of the model that a capture came from.")] = None,
    request: Annotated[Path | None, typer.Option(help="The /generate or chat request behind a capture.")] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    reasoning_parser: flags.ReasoningParser = None,
    tool_call_parser: flags.ToolCallParser = None,
    parser_path: Annotated[ParserPath | None, flags.PARSER_PATH] = None,
    markers: Annotated[MarkerMode | None, flags.MARKERS] = None,
    repairs: Annotated[bool | None, flags.REPAIRS] = None,
) -> None:
    """Print the reply that saved tokens give. Exits 1 if it is an error, and 2 if the file cannot be read."""
    given = locals()
    changes = {name: given[name] for name in _PARSING if given[name] not in (None, "")}
    text, conventions = read_text(file), OPENAI
    try:
        if model and not is_recording(text):
            if repairs is not None:
                flags.check_repairs_apply(parser_path)
            settings = ModelSettings(trust_remote_code=trust_remote_code, fast_encoder=False, **changes)
            asked, plan, recording = _from_capture(text, file, model, settings, request, stream=stream)
        elif model or request:
            raise CommandError("--model and --request are for a capture of /generate, which needs --model")
        elif text.lstrip().startswith(("data:", ":")) or '"output_ids"' in text.partition("\n")[0]:
            raise CommandError(f"{file} is not a recording; if it is a capture of /generate, pass --model")
        else:
            recording = load_recording(file)
            conventions = DIALECTS[recording.request.route].conventions
            asked, plan = _from_recording(recording, changes, stream=stream)
        body, error = play(plan, RecordedEngine(recording, step), narrowed(asked.reply, plan.ask.fetch), conventions)
    except ApiError as refusal:
        body, error = conventions.error_body(refusal), refusal
    print(printable_json(body), end="" if body.endswith(b"\n") else "\n")
    raise typer.Exit(1 if error else 0)


def _from_recording(recording: Recording, changes: dict[str, Any], *, stream: bool) -> tuple[Request, Plan]:
    body = recording.request.body if isinstance(recording.request.body, dict) else {}
    request, plan = recorded_plan(recording, body | {"stream": stream})
    if changes and recording.request.route == "/v1/completions":
        raise CommandError("no parser runs on /v1/completions, so this recording has no other reading")
    changes = {name: None if value == "none" else value for name, value in changes.items()}
    if ("tool_call_parser", None) in changes.items():
        changes["tools"] = ()
    plan = replace(plan, options=msgspec.structs.replace(plan.options, **changes))
    if "repairs" in changes:
        flags.check_repairs_apply(plan.options.parser_path)
    with or_fail(kind=ValueError):
        plan.keeper(0)
    return request, plan


def _from_capture(
    text: str, file: Path, source: str, settings: ModelSettings, request: Path | None, *, stream: bool
) -> tuple[Request, Plan, Recording]:
    from ..model.model import Model
    from ..recordings.captures import read_capture

    saved = parse_saved(text, file)
    body = parse_saved(read_text(request), request).documents[0] if request else {}
    prepare_imports(settings, None)
    return read_capture(saved, Model(source, settings), body, stream=stream)
