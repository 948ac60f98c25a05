"""What the server says when it starts."""

import ipaddress
import json
import shlex
from collections.abc import Iterator
from contextlib import suppress

from tokenkeep.formats import Format

from ..episodes.opening import name_of
from ..errors import ApiError
from ..model.detection.choosing import Parser
from ..model.model import Model
from ..prompt.renderers.jinja import Jinja
from ..settings import ServerSettings
from ..terminal import printable
from .sources import Live, Replayed


def banner(source: Live | Replayed, settings: ServerSettings, port: int, absence: ApiError | None) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    if isinstance(source, Live):
        rows, warnings = _describe(source)
    else:
        rows, warnings = {"Replaying": f"{len(source.recordings)} recordings"}, []
    if absence:
        warnings.append(f"{absence.message}. Until it answers, /health is 503.")
    if not settings.api_key and not _is_loopback(settings.host):
        warnings.append(
            f"listening on {settings.host} without --api-key: anyone who can reach this port can use the model."
        )
    if settings.record:
        rows["Recording"] = settings.record
    if settings.episodes:
        rows["Episodes"] = f"{url}/episodes/ID/v1, kept in {name_of(settings.episodes)}"
    if settings.trainer_key_file:
        rows["Trainer key"] = f"in {settings.trainer_key_file}"
    rows["Serving"] = f"{url}/v1"
    lines = [f"{name:<11} {printable(value)}" for name, value in rows.items()]
    lines += [f"Warning: {printable(warning)}" for warning in warnings]
    if isinstance(source, Live):
        question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        body = shlex.quote(json.dumps(question | {"logprobs": True, "return_token_ids": True}))
        key = ' -H "Authorization: Bearer $TOKENKEEP_API_KEY"' if settings.api_key else ""
        lines.append(
            f"\nTry:\n  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n    -d {body}\n"
        )
    return "\n".join(lines)


def _describe(source: Live) -> tuple[dict[str, str], list[str]]:
    model, engine, warnings = source.service.model, source.service.engine, list(source.service.warnings)
    if not model:
        return {"Model": "the engine's, once it answers", "Engine": str(engine)}, warnings
    options = model.options
    if options.tool_call_parser and not model.template.shows_tools:
        warnings.append(
            "the chat template leaves `tools` out of the prompt: describe them in a message, or pass --chat-template."
        )
    warnings += _unknown_formats(model)
    rows = {
        "Model": model.name if model.name == model.source else f"{model.name} ({model.source})",
        "Engine": str(engine),
        **({} if isinstance(model.template.renderer, Jinja) else {"Prompts": model.template.renderer.name}),
        "Encoder": model.encoder.name,
        "Reasoning": _reasoning(model),
        "Tool calls": _calls(model),
        "Parser path": options.parser_path,
    }
    return rows, warnings


def _reasoning(model: Model) -> str:
    parser, flag = model.parsers.reasoning, model.settings.reasoning_parser
    block = Format.named(parser.name, None).block
    if not block or not parser.name or parser.name.startswith("{"):
        return _name(parser, flag)
    markers = f"{block.open}…{block.close}"
    # Many families share one block, and its name matters only where it chooses one of SGLang's detectors.
    return f"{parser.name} ({markers})" if flag or model.options.parser_path == "sglang" else markers


def _calls(model: Model) -> str:
    name, calls = _name(model.parsers.calls, model.settings.tool_call_parser), model.format.calls
    return f"{name} ({calls.opener.decode()})" if calls and name == model.parsers.calls.name else name


def _name(parser: Parser, flag: str | None) -> str:
    if not parser.name:
        return "unknown" if parser.unknown else "none"
    if not parser.name.startswith("{"):
        return parser.name
    return f"{'declared as' if flag else 'learnt from the template:'} {shlex.quote(parser.name)}"


def _unknown_formats(model: Model) -> Iterator[str]:
    settings, parsers = model.settings, model.parsers
    for what, option, flag, parser in (
        ("reasoning", "--reasoning-parser", settings.reasoning_parser, parsers.reasoning),
        ("tool calls", "--tool-call-parser", settings.tool_call_parser, parsers.calls),
    ):
        if not parser.unknown:
            continue
        subject = f"the given {option} does not read" if flag else f"no format on the {settings.parser_path} path reads"
        advice = "Leave the flag out to have it detected" if flag else f"Pass {option} a name, a declaration or none"
        yield (
            f"{subject} this template's {what} back exactly, so markers may stay in the content, "
            f"and replies warn of unknown_format. {advice}."
        )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
