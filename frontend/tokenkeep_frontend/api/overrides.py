"""A trainer's fields, which take the place of a harness's."""

from typing import Any

from msgspec.structs import replace

from ..core.conversation import Conversation, ToolChoice
from ..core.messages import without_nulls
from ..errors import ApiError, bad_request
from ..generation.ask import Ask
from ..generation.planning import make_plan
from ..model.model import Model
from ..prompt.samples import SAMPLE_QUESTION
from ..prompt.thinking import SWITCHES
from .fields import TurnFields
from .history import Body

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
        fields = TurnFields.of(Body(given))
        ask = _ask_of(fields)
        if model:
            make_plan(model, replace(ask, lowers_max_tokens=True))
    except ApiError as error:
        where = f"sampling.{error.param}" if error.param else "sampling"
        raise bad_request(where, error.message.removeprefix(f"{error.param}: ")) from None
    return {name: getattr(fields, name) for name in given}


def overridden(ask: Ask, overrides: dict[str, Any]) -> Ask:
    if not overrides:
        return ask
    if sets_all_sampling(overrides):
        grammar = ask.sampling.grammar
        if grammar and grammar.kind != "json_schema":  # a harness cannot work without a format for the answer
            problem = "this episode's trainer sets the sampling, which such a grammar would change"
            raise bad_request(grammar.where, problem)
        ask, overrides = replace(ask, constrains_free_calls=False), _NEUTRAL | _UNSET | overrides
    trainers = _ask_of(TurnFields.of(Body(without_nulls(overrides))))
    sampling, reading = (
        {name: getattr(part, name) for name in overrides.keys() & part.__struct_fields__}
        for part in (trainers.sampling, trainers.reading)
    )
    if "max_tokens" in sampling and ask.sampling.max_tokens is not None:
        sampling["max_tokens"] = min(sampling["max_tokens"], ask.sampling.max_tokens)
    if "lora_path" in overrides:  # an adapter in the harness's `model` would win over it
        names = ask.names | {"lora_path": "sampling.lora_path"}
        ask = replace(ask, model=None, lora_path=trainers.lora_path, names=names)
    variables = _variables(ask.conversation.variables, trainers.conversation.variables)
    ask = replace(ask, source=replace(ask.conversation, variables=variables))
    return replace(ask, sampling=replace(ask.sampling, **sampling), reading=replace(ask.reading, **reading))


def _ask_of(fields: TurnFields) -> Ask:
    return fields.ask(Conversation(messages=(SAMPLE_QUESTION,), variables=fields.variables()), Body({}), ToolChoice())


def _variables(harness: dict[str, Any], trainers: dict[str, Any]) -> dict[str, Any]:
    """Thinking has several switches, and one that the harness set would win over another of the trainer's."""
    switches = [trainers[name] for name in SWITCHES if name in trainers]
    if not switches:
        return harness | trainers
    keeps_effort = all(switches) and harness.get("reasoning_effort") != "none"
    dropped = SWITCHES if keeps_effort else (*SWITCHES, "reasoning_effort")
    return {name: value for name, value in harness.items() if name not in dropped} | trainers
