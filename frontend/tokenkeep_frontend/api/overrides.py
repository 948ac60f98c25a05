"""A trainer's fields, which take the place of a harness's."""

from typing import Any, TypeVar

from msgspec.structs import replace

from ..core.messages import without_nulls
from ..errors import ApiError, bad_request
from ..model.model import Model
from ..prompt.thinking import SWITCHES
from ..turns.planning import make_plan
from .decoding import parse
from .fields import TurnFields

Fields = TypeVar("Fields", bound=TurnFields)

_NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": {},
}
"""What shapes the distribution, and the values that leave it as the model made it."""

_UNSET: dict[str, Any] = {"seed": None, "min_tokens": 0, "ignore_eos": False}
_NAMES = (
    *(*_NEUTRAL, *_UNSET, "max_tokens", "stop", "stop_token_ids"),
    *("reasoning_effort", "chat_template_kwargs", "lora_path"),
)


def sets_all_sampling(overrides: dict[str, Any]) -> bool:
    """A trainer that shapes the distribution at all does so alone, or its forward pass would give other logprobs."""
    return not overrides.keys().isdisjoint(_NEUTRAL)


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
    if sets_all_sampling(overrides):
        _refuse_grammars(request)
        fields = _NEUTRAL | _UNSET | overrides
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


def _refuse_grammars(request: TurnFields) -> None:
    """All but a format for the answer, which a harness cannot work without."""
    given = {
        "regex": request.regex,
        "ebnf": request.ebnf,
        "structural_tag": request.structural_tag,
        "response_format": (request.response_format or {}).get("type") == "structural_tag",
    }
    for name, value in given.items():
        if value:
            raise bad_request(name, "this episode's trainer sets the sampling, which such a grammar would change")
