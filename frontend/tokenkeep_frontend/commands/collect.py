"""`tokenkeep collect`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..collection.progress import parse_count
from ..errors import CommandError, or_fail
from ..model.imports import prepare_imports
from ..settings import EngineSettings
from . import flags
from .flags import flag, json_object

_ENGINE = EngineSettings()
_REQUEST_FIELDS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "stop", "seed", "logprobs", "top_logprobs", "reasoning_effort", "lora_path"),
)


def _sampling(name: str, help: str = "Default: the model's.", **more: Any) -> Any:
    return flag(name, "Sampling", help, **more)


def collect(
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="Each is a dataset: a file of JSON, Parquet or CSV, a folder of shards, or hf:NAME:SUBSET:SPLIT.",
            metavar="INPUT",
        ),
    ],
    prompt_field: Annotated[
        str | None, flag("--prompt-field", "Input", "The column with the prompt or conversation.", metavar="COLUMN")
    ] = None,
    prompt_template: Annotated[
        str | None, flag("--prompt-template", "Input", "The prompt, made of columns: 'Sum up: {article}'.")
    ] = None,
    limit: Annotated[int | None, flag("--limit", "Input", "Take only each input's first samples.", min=1)] = None,
    shard: Annotated[
        str | None, flag("--shard", "Input", "Take every Nth sample, from the Ith: 0/4 to 3/4.", metavar="I/N")
    ] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Input", "Show the first prompts, and generate nothing.")] = False,
    out: Annotated[
        Path | None, flag("--out", "Run", "The folder in which each dataset gets its own. A run needs it.")
    ] = None,
    turns: Annotated[
        Literal["last", "first", "all"], flag("--turns", "Run", "Which of the assistant's turns to make afresh.")
    ] = "last",
    n: Annotated[int, flag("--n", "Run", "Rows for each sample.", min=1, max=1024)] = 1,
    concurrency: Annotated[int, flag("--concurrency", "Run", "Samples in flight.", min=1)] = 64,
    max_dataset_tokens: Annotated[
        str | None, flag("--max-dataset-tokens", "Run", "Start no more samples after this many completion tokens: 10M.")
    ] = None,
    retry_refused: Annotated[bool, flag("--retry-refused", "Run", "Try refused samples again.")] = False,
    allow_empty_reasoning: Annotated[
        bool, flag("--allow-empty-reasoning", "Run", "Go on even if 50 samples in a row lack the reasoning expected.")
    ] = False,
    allow_truncated: Annotated[
        bool, flag("--allow-truncated", "Run", "Go on even if 50 samples in a row are cut off.")
    ] = False,
    keep: Annotated[
        list[str] | None, flag("--keep", "Columns", "Copy these columns of the input: a,b.", metavar="COLUMNS")
    ] = None,
    logprobs: Annotated[bool, flag("--logprobs", "Columns", "Keep each token's logprob.")] = False,
    top_logprobs: Annotated[
        int | None, flag("--top-logprobs", "Columns", "Keep that, and so many of the likeliest tokens.", min=1)
    ] = None,
    sampling_mask: Annotated[
        bool, flag("--sampling-mask", "Columns", "Keep the tokens that could have been sampled.")
    ] = False,
    routed_experts: Annotated[bool, flag("--routed-experts", "Columns", "Keep each token's experts.")] = False,
    max_tokens: Annotated[int | None, _sampling("--max-tokens", "For each turn. Default: all that fit.", min=1)] = None,
    temperature: Annotated[float | None, _sampling("--temperature")] = None,
    top_p: Annotated[float | None, _sampling("--top-p")] = None,
    top_k: Annotated[int | None, _sampling("--top-k")] = None,
    min_p: Annotated[float | None, _sampling("--min-p")] = None,
    repetition_penalty: Annotated[float | None, _sampling("--repetition-penalty")] = None,
    presence_penalty: Annotated[float | None, _sampling("--presence-penalty", "Default: 0.")] = None,
    frequency_penalty: Annotated[float | None, _sampling("--frequency-penalty", "Default: 0.")] = None,
    stop: Annotated[list[str] | None, _sampling("--stop", "A stop string. May be repeated.", metavar="TEXT")] = None,
    seed: Annotated[int, _sampling("--seed", "For the shuffle, and for each sample's own seed.", min=0)] = 0,
    reasoning_effort: Annotated[str | None, _sampling("--reasoning-effort", "As in a chat request.")] = None,
    chat_template_kwargs: Annotated[
        str | None, _sampling("--chat-template-kwargs", "The template's variables, as a JSON object.")
    ] = None,
    lora_path: Annotated[str | None, _sampling("--lora-path", "The name of a LoRA adapter of the engine's.")] = None,
    backend: flags.Backend = None,
    backend_api_key: flags.BackendApiKey = None,
    backend_admin_key: flags.BackendAdminKey = None,
    connect_timeout: flags.ConnectTimeout = _ENGINE.connect_timeout,
    idle_timeout: flags.IdleTimeout = _ENGINE.idle_timeout,
    stream_interval: flags.StreamInterval = None,
    model: flags.Model = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    chat_template: flags.ChatTemplate = None,
    max_model_len: flags.MaxModelLen = None,
    escape_special_tokens: flags.EscapeSpecialTokens = None,
    reasoning_parser: flags.ReasoningParser = None,
    tool_call_parser: flags.ToolCallParser = None,
    parser_path: flags.Path = "unified",
    markers: flags.Markers = "token",
    repairs: flags.Repairs = True,
) -> None:
    """Generate training rows, and resume where an earlier run ended. Exits 1 if samples were refused."""
    given = locals()
    with or_fail("--max-dataset-tokens", ValueError):
        cap = None if max_dataset_tokens is None else parse_count(max_dataset_tokens)
    if prompt_field is not None and prompt_template is not None:
        raise CommandError("give either --prompt-field or --prompt-template")
    model_settings = flags.model_settings(given | {"fast_encoder": False})
    engine_settings = flags.engine_settings(given)
    prepare_imports(model_settings, engine_settings)
    from ..collection import preview, run
    from ..collection.layouts.prompts import PromptTemplate
    from ..collection.layouts.sample import Layout
    from ..collection.task import Shard, Task

    with or_fail("--prompt-template", ValueError):
        template = None if prompt_template is None else PromptTemplate(prompt_template)
    task = Task(
        inputs=inputs,
        layout=Layout(field=prompt_field, template=template),
        limit=limit,
        shard=Shard(*_shard(shard or "0/1")),
        turns=turns,
        n=n,
        request=_request(given),
        keep=list(dict.fromkeys(name.strip() for names in keep or () for name in names.split(","))),
        concurrency=concurrency,
        cap=cap,
        retry_refused=retry_refused,
        allow_empty_reasoning=allow_empty_reasoning,
        allow_truncated=allow_truncated,
    )
    if dry_run:
        raise typer.Exit(preview.preview(task, out, model_settings, engine_settings))
    if out is None:
        raise CommandError("--out is needed: the folder to write to")
    raise typer.Exit(run.collect(task, out, model_settings, engine_settings))


def _request(given: dict[str, Any]) -> dict[str, Any]:
    request = {name: given[name] for name in _REQUEST_FIELDS if given[name] not in (None, [])}
    if variables := json_object("--chat-template-kwargs", given["chat_template_kwargs"]):
        request["chat_template_kwargs"] = variables
    if given["top_logprobs"]:
        request["logprobs"] = True
    return request | {f"return_{name}": True for name in ("sampling_mask", "routed_experts") if given[name]}


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise CommandError(f"--shard takes I/N, with I from 0 to N-1, such as 0/4; not {text!r}")
    return int(found[1]), int(found[2])
