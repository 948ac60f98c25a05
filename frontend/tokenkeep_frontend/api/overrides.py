"""The sampling fields that a trainer sets for an episode, which override those in the harness's requests."""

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
"""The fields that shape the distribution, each with the value that leaves the model's distribution unchanged."""

_UNSET: dict[str, Any] = {"seed": None, "min_tokens": 0, "ignore_eos": False}
_NAMES = (
    *(*_NEUTRAL, *_UNSET, "max_tokens", "stop", "stop_token_ids"),
    *("reasoning_effort", "chat_template_kwargs", "lora_path"),
)


def sets_all_sampling(overrides: dict[str, Any]) -> bool:
    """Whether the trainer sets any field that shapes the distribution.

    If so, all such fields of the harness's are ignored, or the trainer's forward pass would give other logprobs.
    """
    return not overrides.keys().isdisjoint(_NEUTRAL)


def read_overrides(given: dict[str, Any], model: Model | None) -> dict[str, Any]:
    """Check the trainer's fields like a request's, so that a mistake is a 400 for the trainer, not the harness."""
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
        # A JSON schema is allowed, since a harness that asks for one cannot work without it.
        if grammar and grammar.kind != "json_schema":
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
    if "lora_path" in overrides:  # `model` is cleared, since an adapter that it names would win over `lora_path`.
        names = ask.names | {"lora_path": "sampling.lora_path"}
        ask = replace(ask, model=None, lora_path=trainers.lora_path, names=names)
    variables = _variables(ask.conversation.variables, trainers.conversation.variables)
    ask = replace(ask, source=replace(ask.conversation, variables=variables))
    return replace(ask, sampling=replace(ask.sampling, **sampling), reading=replace(ask.reading, **reading))


def _ask_of(fields: TurnFields) -> Ask:
    return fields.ask(Conversation(messages=(SAMPLE_QUESTION,), variables=fields.variables()), Body({}), ToolChoice())


def _variables(harness: dict[str, Any], trainers: dict[str, Any]) -> dict[str, Any]:
    """Merge the harness's template variables with the trainer's.

    Several variables switch thinking. If the trainer sets any, the harness's are dropped, or one of them might win.
    """
    switches = [trainers[name] for name in SWITCHES if name in trainers]
    if not switches:
        return harness | trainers
    keeps_effort = all(switches) and harness.get("reasoning_effort") != "none"
    dropped = SWITCHES if keeps_effort else (*SWITCHES, "reasoning_effort")
    return {name: value for name, value in harness.items() if name not in dropped} | trainers
