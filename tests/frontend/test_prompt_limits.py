"""What a request may cost before it is refused. These count work, and not time."""

import re
from concurrent.futures import CancelledError
from unittest.mock import patch

import pytest

from support.frontend import CHAT, COMPLETIONS, ApiError, client_that_leaves, load
from support.models import CONTEXT
from support.processes import HELLO

HUGE = " word" * 2_000_000
TURN = [*HELLO, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": HUGE}]}),
        (CHAT, {"messages": [*TURN, {"role": "user", "content": HUGE}], "required_prefix_token_ids": [1]}),
        (CHAT, {"messages": HELLO * (CONTEXT + 1)}),
        (COMPLETIONS, {"prompt": HUGE}),
    ],
    ids=["message", "next turn", "many messages", "completion"],
)
def test_what_cannot_fit_is_refused_before_it_is_all_tokenized(model, route, body):
    with pytest.raises(ApiError, match="context length") as caught:
        model.prompt(route, **body)
    counted = int(re.search(r"the prompt has (\d+)", caught.value.message)[1])  # so far
    assert CONTEXT < counted < 20_000


def test_a_prompt_of_long_tokens_that_just_fits_is_taken(folder):
    assert len(load(folder, max_model_len=9000).prompt(COMPLETIONS, prompt="</tool_call>" * 9000, max_tokens=0)) == 9000


def test_work_stops_when_its_client_has_gone(model):
    with (
        client_that_leaves() as leave,
        patch.object(model.tokenizer, "encode", side_effect=lambda *_, **__: leave() or [1]) as encode,
        pytest.raises(CancelledError),
    ):
        model.prompt(COMPLETIONS, prompt=["a"] * 100)
    assert encode.call_count == 1


def grammar_for(folder, definitions):
    model = load(folder, tool_call_parser="qwen3_coder", max_model_len=10**6)
    properties = {name: {"$ref": f"#/$defs/{name}"} for name in definitions}
    tool = {"function": {"name": "f", "parameters": {"properties": properties, "$defs": definitions}}}
    return model.sent(input_ids=[1], tools=[tool], tool_choice="required")["sampling_params"]["structural_tag"]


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
