"""What the server says when it starts."""

import ipaddress
import json
import shlex
from contextlib import suppress

from ..errors import ApiError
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
    reasoning, calls = options.reasoning_parser or "none", options.tool_call_parser or "none"
    if model.format.block:
        reasoning += f" ({model.format.block.open})"
    if model.format.calls:
        calls += f" ({model.format.calls.opener.decode()})"
    rows = {
        "Model": model.name if model.name == model.source else f"{model.name} ({model.source})",
        "Engine": str(engine),
        "Reasoning": reasoning,
        "Tool calls": calls,
        "Parser path": options.parser_path,
    }
    return rows, warnings


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
