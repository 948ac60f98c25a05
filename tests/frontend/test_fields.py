"""No field vanishes. tests/live/test_fields.py holds the samples against SGLang's and OpenAI's own lists."""

import json

import pytest

from support import models
from support.fields import BODIES, SAMPLES, fate, outcome
from support.frontend import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ApiError, load
from support.processes import HELLO
from tokenkeep import Step
from tokenkeep_frontend.engines.sglang.info import ServerInfo
from tokenkeep_frontend.engines.sglang.request import request_for
from tokenkeep_frontend.engines.sglang.router import dropped

OF_OTHER_ROUTES = {
    CHAT: {"request_id", "include"},
    COMPLETIONS: {
        *("request_id", "include", "tools", "parallel_tool_calls", "separate_reasoning"),
        *("thinking", "reasoning", "reasoning_effort", "chat_template_kwargs"),
    },
    RESPONSES: set(),
    MESSAGES: {"request_id", "include"},
}
"""These have nothing to act on there: no template or parser runs on completions."""


@pytest.mark.parametrize("dialect", BODIES)
def test_every_field_is_honoured_or_refused_by_name(model, tokens, dialect):
    fates = {name: fate(model, tokens, dialect, name) for name in SAMPLES.keys() - OF_OTHER_ROUTES[dialect]}
    assert {name: each for name, each in fates.items() if each not in ("honoured", "refused", "cannot matter")} == {}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, "thinking.budget_tokens"),
        ({"thinking": {"type": "deep"}}, "thinking"),
        ({"reasoning": "none"}, "reasoning"),
        ({"enable_thinking": "perhaps"}, "enable_thinking"),
        ({"thinking": {"type": "enabled", "clear_thinking": [1]}}, "thinking.clear_thinking"),
        ({"reasoning": {"max_tokens": 0}}, "reasoning.max_tokens"),
        ({"nvext": {"top_k": 0}}, "nvext.top_k"),
        ({"lora_path": 1}, "lora_path"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"temperature": "nan"}, "temperature"),
        ({"cache_salt": ["a", "b"]}, "cache_salt"),
        ({"bootstrap_room": 1, "n": 2}, "bootstrap_room"),
        ({"routing_key": "a\r\nx: y"}, "routing_key"),
        ({"messages": [{"role": "system", "content": "", "tools": [{}]}]}, "messages[0].tools"),
        ({"json_schema": '{"items":' * 985 + "{}" + "}" * 985}, "json_schema"),
        ({"structural_tag": "[" * 200 + "]" * 200}, "structural_tag"),
    ],
)
def test_a_refusal_names_its_field(model, fields, param):
    with pytest.raises(ApiError) as caught:
        model.prompt(**{"messages": HELLO, **fields})
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
        {"enable_thinking": "false"},
        {"reasoning": {"enabled": 0}},
    ],
)
def test_thinking_is_switched_off_in_any_spelling(tmp_path, fields):
    model = load(
        models.byte_level(
            tmp_path, template="{{ enable_thinking | tojson if enable_thinking is defined }} {{ messages[0].content }}"
        )
    )
    assert model.decode(model.prompt(messages=HELLO, **fields)) == "false Hello"


def test_values_that_ask_for_nothing_are_taken(model, tokens):
    neutral = {
        "logprob_start_len": -1,
        "top_logprobs_num": 0,
        "best_of": 1,
        "verbosity": "medium",
        "suffix": "",
        "echo": 0,
        "return_hidden_states": "false",
    }
    neutral |= {"return_flat_raw_top_logprobs_b64": True, "routed_experts_start_len": 0, "modalities": ["text"]}
    assert outcome(model, tokens, CHAT, {"messages": HELLO, **neutral}) == outcome(
        model, tokens, CHAT, {"messages": HELLO}
    )


def test_numbers_are_taken_in_the_spellings_that_sglang_takes(model, tokens):
    loose = {"prompt": [1.0, 2], "max_tokens": 1.0, "top_k": "5", "temperature": "0.5", "stream": "true", "echo": 1}
    exact = {"prompt": [1, 2], "max_tokens": 1, "top_k": 5, "temperature": 0.5, "stream": True, "echo": True}
    assert repr(outcome(model, tokens, COMPLETIONS, loose)) == repr(outcome(model, tokens, COMPLETIONS, exact))


def test_the_models_own_name_may_have_a_colon(folder):
    name = "s3://bucket/model"
    model, body = load(folder, served_model_name=name), {"messages": HELLO, "model": name}
    reply = json.loads(b"".join(model.answer(CHAT, body, [Step([1], finish="length")])))
    assert reply["model"] == name and "lora_path" not in model.sent(**body)


def test_a_list_has_a_value_for_each_prompt(model):
    jobs = model.jobs(COMPLETIONS, prompt=["a", "b"], n=2, cache_salt=["x", "y"])
    assert [job.routing.cache_salt for job in jobs] == ["x", "x", "y", "y"]


def sent_for(model, info=None, headers=None, **fields):
    (job,) = model.jobs(headers=headers, **{"messages": HELLO, "max_tokens": 5, **fields})
    return request_for(job, info or ServerInfo(), None)


def test_an_older_engine_gets_the_salt_in_its_extra_key_and_no_two_collide(model):
    pairs = [("a", "b"), ("ab", None), ("a", None), (None, "a")]
    sent = [sent_for(model, ServerInfo(version="0.5.13"), cache_salt=salt, extra_key=key).fields for salt, key in pairs]
    assert len({fields["extra_key"] for fields in sent}) == 4 and not any("cache_salt" in fields for fields in sent)


def test_a_session_is_refused_for_an_engine_that_would_ignore_it(model):
    with pytest.raises(ApiError, match=r"session_id: the engine is SGLang 0\.5\.14"):
        sent_for(model, ServerInfo(version="0.5.14"), session_id="a")


def test_only_the_labels_that_the_engine_allows_are_passed(model):
    info = ServerInfo(
        tokenizer_metrics_custom_labels_header="X-Labels", tokenizer_metrics_allowed_custom_labels=["team"]
    )
    assert sent_for(model, info, {b"x-labels": b'{"team": "a", "other": "b"}'}).fields["custom_labels"] == {"team": "a"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logit_bias": {"1": 1}}, "logit_bias"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"seed": -1}, "negative seed"),
        ({"max_tokens": None}, "without max_tokens"),
        ({"session_id": "a"}, "session_id"),
    ],
)
def test_what_the_router_would_drop_is_known(model, fields, words):
    (cause,) = dropped(sent_for(model, **fields))
    assert words in cause
