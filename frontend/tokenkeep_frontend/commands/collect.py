"""`tokenkeep collect`."""

import asyncio
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from ..collection.figures import parse_count
from ..errors import CommandError
from ..model.imports import prepare_imports
from ..settings import EngineSettings, ModelSettings
from . import flags
from .flags import fill, flag, json_object

_ENGINE = EngineSettings()
_REQUEST_FIELDS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "stop", "seed", "logprobs", "reasoning_effort"),
)


def _sampling(name: str, help: str = "Default: the model's.", **more: Any) -> Any:
    return flag(name, "Sampling", help, **more)


def collect(
    inputs: Annotated[list[Path], typer.Argument(help="JSON Lines or a JSON array; one dataset a file.")],
    out: Annotated[Path, flag("--out", "Run", "The folder in which each dataset gets its own.")],
    concurrency: Annotated[int, flag("--concurrency", "Run", "Samples in flight.", min=1)] = 64,
    max_dataset_tokens: Annotated[
        str | None, flag("--max-dataset-tokens", "Run", "Start no more samples after this many completion tokens: 10M.")
    ] = None,
    allow_empty_reasoning: Annotated[
        bool, flag("--allow-empty-reasoning", "Run", "Go on even if a reasoning model's first 50 samples have none.")
    ] = False,
    max_tokens: Annotated[
        int | None, _sampling("--max-tokens", "For each sample. Default: all that fit.", min=1)
    ] = None,
    temperature: Annotated[float | None, _sampling("--temperature")] = None,
    top_p: Annotated[float | None, _sampling("--top-p")] = None,
    top_k: Annotated[int | None, _sampling("--top-k")] = None,
    min_p: Annotated[float | None, _sampling("--min-p")] = None,
    repetition_penalty: Annotated[float | None, _sampling("--repetition-penalty")] = None,
    presence_penalty: Annotated[float | None, _sampling("--presence-penalty", "Default: 0.")] = None,
    frequency_penalty: Annotated[float | None, _sampling("--frequency-penalty", "Default: 0.")] = None,
    stop: Annotated[list[str] | None, _sampling("--stop", "A stop string. May be repeated.")] = None,
    seed: Annotated[int, _sampling("--seed", "For the shuffle, and for each sample's own seed.", min=0)] = 0,
    logprobs: Annotated[bool, _sampling("--logprobs", "Keep each token's logprob.")] = False,
    reasoning_effort: Annotated[str | None, _sampling("--reasoning-effort", "As in a chat request.")] = None,
    chat_template_kwargs: Annotated[
        str | None, _sampling("--chat-template-kwargs", "The template's variables, as a JSON object.")
    ] = None,
    backend: flags.Backend = None,
    backend_api_key: flags.BackendApiKey = None,
    connect_timeout: flags.ConnectTimeout = _ENGINE.connect_timeout,
    idle_timeout: flags.IdleTimeout = _ENGINE.idle_timeout,
    stream_interval: flags.StreamInterval = None,
    model: flags.Model = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    chat_template: flags.ChatTemplate = None,
    max_model_len: flags.MaxModelLen = None,
    escape_special_tokens: flags.EscapeSpecialTokens = False,
    reasoning_parser: flags.ReasoningParser = None,
    tool_call_parser: flags.ToolCallParser = None,
    parser_path: flags.Path = "unified",
    markers: flags.Markers = "token",
) -> None:
    """Generate training rows, and resume where an earlier run ended. Exits 1 if samples were refused."""
    given = locals()
    request = {name: given[name] for name in _REQUEST_FIELDS if given[name] not in (None, [])}
    if variables := json_object("--chat-template-kwargs", chat_template_kwargs):
        request["chat_template_kwargs"] = variables
    try:
        cap = None if max_dataset_tokens is None else parse_count(max_dataset_tokens)
    except ValueError as error:
        raise CommandError(f"--max-dataset-tokens: {error}") from None
    for stem, count in Counter(path.stem for path in inputs).items():
        if count > 1:
            raise CommandError(f"{count} inputs are named {stem}, and would share a folder: rename one")
    model_settings, engine_settings = fill(ModelSettings, given), flags.engine_settings(given)
    prepare_imports(model_settings, engine_settings)
    from ..collection import run

    task = run.Task(
        inputs=inputs,
        out=out,
        request=request,
        concurrency=concurrency,
        cap=cap,
        allow_empty_reasoning=allow_empty_reasoning,
    )
    raise typer.Exit(asyncio.run(run.collect(task, model_settings, engine_settings)))
