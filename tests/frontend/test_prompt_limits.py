"""What a request may cost before it is refused. These count work, and not time."""

import threading
from concurrent.futures import CancelledError
from contextvars import copy_context
from unittest.mock import patch

import pytest

from support.models import CONTEXT
from support.plans import chat_plan
from support.processes import HELLO
from tokenkeep_frontend.api.completions import COMPLETIONS
from tokenkeep_frontend.errors import ApiError
from tokenkeep_frontend.model.cancelling import abandoned
from tokenkeep_frontend.model.model import Model
from tokenkeep_frontend.settings import ModelSettings
from tokenkeep_frontend.turns.planning import make_plan

HUGE = " word" * 2_000_000
TURN = [*HELLO, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    "plan",
    [
        lambda model: chat_plan(model, messages=[{"role": "user", "content": HUGE}]),
        lambda model: chat_plan(
            model, messages=[*TURN, {"role": "user", "content": HUGE}], required_prefix_token_ids=[1]
        ),
        lambda model: chat_plan(model, messages=HELLO * (CONTEXT + 1)),
        lambda model: make_plan(model, COMPLETIONS.read({"prompt": HUGE}).ask()),
    ],
    ids=["message", "next turn", "many messages", "completion"],
)
def test_what_cannot_fit_is_refused_before_it_is_all_tokenized(model, plan):
    with (
        patch.object(model.tokenizer, "encode", side_effect=model.tokenizer.encode) as encode,
        pytest.raises(ApiError, match="context length"),
    ):
        plan(model)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 100_000


def test_a_prompt_of_long_tokens_that_just_fits_is_taken(model):
    text = "</tool_call>" * 9000
    assert len(model.encoder.encode(text, most=9000)) == 9000


def test_work_stops_when_its_client_has_gone(model):
    context, gone = copy_context(), threading.Event()
    context.run(abandoned.set, gone)
    ask = COMPLETIONS.read({"prompt": ["a"] * 100}).ask()
    with (
        patch.object(model.tokenizer, "encode", side_effect=lambda *_, **__: gone.set() or [1]) as encode,
        pytest.raises(CancelledError),
    ):
        context.run(make_plan, model, ask)
    assert encode.call_count == 1


def grammar_for(folder, definitions):
    model = Model(str(folder), ModelSettings(tool_call_parser="qwen3_coder", max_model_len=10**6))
    properties = {name: {"$ref": f"#/$defs/{name}"} for name in definitions}
    tool = {"function": {"name": "f", "parameters": {"properties": properties, "$defs": definitions}}}
    return chat_plan(model, input_ids=[1], tools=[tool], tool_choice="required").sampling.grammar.source


def test_an_argument_gets_only_the_definitions_that_it_uses(folder):
    definitions = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n - n % 2}"}} for n in range(700)}
    source = grammar_for(folder, definitions)
    assert (
        len(source) < 1_000_000 and source.count('"d698": {') == 2 * 2
    )  # by two arguments, in a first call and in more


def test_a_grammar_that_would_be_huge_is_refused(folder):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{(n + 1) % 700}"}} for n in range(700)}
    with pytest.raises(ApiError, match=r"tools: .* over 8 MiB"):
        grammar_for(folder, chain)
