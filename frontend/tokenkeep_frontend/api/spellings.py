"""Other servers' names and formats for our request and reply fields, such as `max_new_tokens` for `max_tokens`."""

from typing import Any

import msgspec

from tokenkeep import Finish

from ..engines.base import Prompt
from ..generation.turn import Turn
from ..pacing.pieces import long_array
from ..prompt.thinking import SWITCHES

_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "data_parallel_rank": "routed_dp_rank",
    "no_stop_trim": "include_stop_str_in_output",
}

EMPTY_DELTA: dict[str, Any] = {"provider_specific_fields": {}}
"""LiteLLM drops a chunk whose delta is `{}`, logprobs and all. It lets this through, and other clients ignore it."""


def respell(fields: dict[str, Any]) -> dict[str, Any]:
    for theirs, ours in _ALIASES.items():
        value = fields.pop(theirs, False)
        if value is not False:
            fields[ours] = value
    match fields.get("reasoning"):
        case {"effort": str() | float() | int() as effort} | {"reasoning_effort": str() | float() | int() as effort}:
            fields.setdefault("reasoning_effort", effort)
    on = as_bool(next(iter(thinking_switches(fields).values()), None))
    variables = fields.get("chat_template_kwargs", {})
    if on is not None and isinstance(variables, dict):
        fields["chat_template_kwargs"] = with_thinking(variables, on)
    return fields


def with_thinking(variables: dict[str, Any], on: bool) -> dict[str, Any]:
    """The template's variables with thinking switched on or off, unless they already set one of the `SWITCHES`."""
    if any(variables.get(name) is not None for name in SWITCHES):
        return variables
    return variables | dict.fromkeys(SWITCHES, on)


def thinking_switches(fields: dict[str, Any]) -> dict[str, Any]:
    """The request's values that switch thinking on or off, by field path, in order of precedence."""
    thinking, reasoning = fields.get("thinking"), fields.get("reasoning")
    if isinstance(thinking, dict):
        kind = str(thinking.get("type", "adaptive"))
        thinking = {"enabled": True, "disabled": False, "adaptive": None}.get(kind, thinking)
    switches = {"thinking": thinking, "enable_thinking": fields.get("enable_thinking")}
    if isinstance(reasoning, dict):
        switches |= {f"reasoning.{key}": reasoning.get(key) for key in ("enabled", "enable")}
    else:
        switches["reasoning"] = reasoning
    return {where: value for where, value in switches.items() if value is not None}


def as_bool(value: Any) -> bool | None:
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        return None


def spelled_as(field: str, body: dict[str, Any]) -> str:
    """The name under which a request gave one of our fields."""
    if field == "reasoning_effort" and field not in body:
        return "reasoning.effort"
    return next((theirs for theirs, ours in _ALIASES.items() if ours == field and theirs in body), field)


def token_name(token: int, piece: bytes, *, by_id: bool) -> str:
    return f"token_id:{token}" if by_id else piece.decode(errors="backslashreplace")


def stop_fields(finish: Finish) -> dict[str, Any]:
    """SGLang's `matched_stop`, and vLLM's `stop_reason`, which is null for EOS."""
    by_eos = finish.stop is not None and finish.stop.kind == "eos"
    return {"matched_stop": finish.matched, "stop_reason": None if by_eos else finish.matched}


def dynamo_fields(
    asked: tuple[str, ...], prompt: Prompt, ids: list[int] | None, finish: Finish | None
) -> dict[str, Any]:
    """Dynamo's top-level `nvext` field, for a chunk or a whole reply."""
    available: dict[str, Any] = {} if ids is None else {"completion_token_ids": ids}
    if finish and asked:
        available |= {"prompt_token_ids": prompt.ids, "stop_reason": stop_fields(finish)["stop_reason"]}
    nvext = {name: available[name] for name in asked if name in available}
    return {"nvext": nvext} if nvext else {}


def meta_info(turn: Turn) -> dict[str, Any]:
    """SGLang's own `meta_info`, corrected for an output that we cut at a stop string or resumed."""
    output, report = turn.output, turn.report.meta_info
    finish, count = output.finish, len(output.ids)
    reason: dict[str, Any] = {"type": finish.reason, "length": count}
    if finish.reason == "abort":
        reason = report.get("finish_reason") or reason
    info: dict[str, Any] = {
        **report,
        "prompt_tokens": turn.prompt.length or report.get("prompt_tokens", 0),
        "cached_tokens": turn.report.cached_tokens,
        "completion_tokens": count,
        "reasoning_tokens": turn.reasoning_tokens,
        "finish_reason": {"type": "stop", "matched": finish.matched} if finish.stop else reason,
        "weight_versions": [
            {"version": each.version, "start": each.tokens[0], "end": each.tokens[1]} for each in finish.weight_versions
        ],
    }
    if finish.weight_versions:
        info["weight_version"] = finish.weight_versions[-1].version
    if len(output.logprobs) == count:
        pairs = zip(output.logprobs, output.ids, strict=True)
        info["output_token_logprobs"] = long_array((*pair, None) for pair in pairs)
        info["output_token_logprobs_length"] = count
    if output.alternatives:
        rows = ([(*pair, None) for pair in row] for row in output.alternatives)
        info["output_top_logprobs"] = long_array(rows, len(output.alternatives[0]))
    return info
