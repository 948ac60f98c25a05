"""A trainer's fields, which take the place of a harness's."""

from typing import Any, TypeVar

from msgspec.structs import replace

from ..errors import ApiError, bad_request
from ..model.messages import without_nulls
from ..model.model import Model
from ..model.thinking import SWITCHES
from ..turns.planning import make_plan
from .decoding import parse
from .fields import TurnFields

Fields = TypeVar("Fields", bound=TurnFields)

_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_tokens", "min_tokens", "seed", "logit_bias", "ignore_eos", "stop", "stop_token_ids"),
    *("reasoning_effort", "chat_template_kwargs", "lora_path"),
)


def read_overrides(given: dict[str, Any], model: Model | None) -> dict[str, Any]:
    """Checked as a request's would be, so that a mistake is the trainer's 400 and not the harness's."""
    given = without_nulls(given)
    for name in given.keys() - _NAMES:
        raise bad_request(f"sampling.{name}", f"expected one of {', '.join(_NAMES)}")
    if isinstance(given.get("lora_path"), list):
        raise bad_request("sampling.lora_path", "expected the name of one adapter")
    try:
        request = parse(given | {"messages": [{"role": "user", "content": "Hello"}]}, TurnFields)
        ask = request.ask()
        if model:
            make_plan(model, replace(ask, lowers_max_tokens=True))
    except ApiError as error:
        where = f"sampling.{error.param}" if error.param else "sampling"
        raise bad_request(where, error.message.removeprefix(f"{error.param}: ")) from None
    return {name: getattr(request, name) for name in given}


def overridden(request: Fields, overrides: dict[str, Any]) -> Fields:
    fields = dict(overrides)
    if "max_tokens" in fields and request.max_tokens is not None:
        fields["max_tokens"] = min(fields["max_tokens"], request.max_tokens)
    if "lora_path" in fields:  # an adapter in the harness's `model` would win over it
        fields |= {"model": None, "origins": request.origins | {"lora_path": "sampling.lora_path"}}
    variables = overrides.get("chat_template_kwargs", {})
    theirs = request.chat_template_kwargs
    # Thinking has several switches, and one that the harness set would win over another of the trainer's.
    if "reasoning_effort" in overrides or not variables.keys().isdisjoint(SWITCHES):
        theirs = {name: value for name, value in theirs.items() if name not in (*SWITCHES, "reasoning_effort")}
    return replace(request, **fields | {"chat_template_kwargs": theirs | variables})
