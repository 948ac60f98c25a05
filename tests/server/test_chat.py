import json

import openai
import pytest
from transformers import AutoTokenizer

from support.engine import Script, alternatives, logprob
from support.models import CONTEXT, TOOLS, VOCAB_SIZE
from support.processes import HELLO, KEEP_ALL, add_up, events_of

TURN = '<think>\nhm\n</think>\n\nParis 🍵\n<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call><|im_end|>'
KEPT = {"logprobs": True, "top_logprobs": 2, "tools": TOOLS, "extra_body": {"return_token_ids": True}}


@pytest.fixture
def ids(engine, tokens):
    engine.play(Script(tokens(TURN), pause=0.001))
    return tokens(TURN)


@pytest.mark.parametrize("helper", [False, True])
def test_the_openai_client(server, engine, ids, helper):
    if helper:
        with server.openai.chat.completions.stream(model="any", messages=HELLO, n=2, **KEPT) as stream:
            reply = stream.get_final_completion()
    else:
        reply = server.openai.chat.completions.create(model="any", messages=HELLO, n=2, **KEPT)
    assert (reply.model, reply.prompt_token_ids) == ("scripted", engine.requests[0]["input_ids"])
    for choice in reply.choices:
        message, entries = choice.message, choice.logprobs.content
        assert (message.role, message.reasoning_content, message.reasoning, message.content) == (
            "assistant",
            "hm",
            "hm",
            "Paris 🍵",
        )
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("run", '{"cmd": "ls"}')
        ]
        assert b"".join(bytes(entry.bytes) for entry in entries) == TURN.encode()
        assert [[[top.logprob, top.token_id, None] for top in entry.top_logprobs] for entry in entries] == [
            alternatives(position, token, 2) for position, token in enumerate(ids)
        ]
    assert len({choice.message.tool_calls[0].id for choice in reply.choices}) == 2
    assert len({request["sampling_params"]["sampling_seed"] for request in engine.requests}) == 2


def test_the_openai_client_streams(server, ids):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.openai.chat.completions.create(model="any", messages=HELLO, **options, **KEPT)
    assert [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", [])] == ids
    assert (last.choices, last.usage.completion_tokens) == ([], len(ids))
    assert last.usage.completion_tokens_details.reasoning_tokens == 2


def test_the_prompt_is_what_transformers_renders(server, engine, folder, ids):
    call = {"id": "1", "type": "function", "function": {"name": "run", "arguments": '{"cmd":"ls"}'}}
    given = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}], "name": None},
        {"role": "assistant", "content": None, "reasoning": "loses", "reasoning_content": "wins", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    meant = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "one two"},
        {
            "role": "assistant",
            "reasoning_content": "wins",
            "tool_calls": [{"function": {"name": "run", "arguments": {"cmd": "ls"}}}],
        },
        given[3],
    ]
    server.choice(messages=given, tools=TOOLS, reasoning_effort="none")
    wanted = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        meant, TOOLS, add_generation_prompt=True, enable_thinking=False
    )
    assert engine.requests[0]["input_ids"] == wanted["input_ids"]


def test_sampling_has_the_models_defaults_and_sglangs_names(server, engine, ids):
    server.choice(top_k=None)
    server.choice(
        temperature=0, top_k=0, max_completion_tokens=9, min_tokens=2, seed=5, logit_bias={"7": -3}, stop=["x"]
    )
    assert [(request["stream"], request["sampling_params"]) for request in engine.requests] == [
        (False, {"temperature": 0.7, "top_k": 50, "max_new_tokens": None}),
        (
            True,
            {
                "temperature": 0,
                "top_k": -1,
                "max_new_tokens": 9,
                "min_new_tokens": 2,
                "sampling_seed": 5,
                "logit_bias": {"7": -3},
            },
        ),
    ]


def test_the_prompt_decides_where_the_output_starts(server, engine, tokens):
    engine.play(Script(tokens("a</think>b<|im_end|>")))
    assert server.choice(chat_template_kwargs={"open_thinking": True})["message"]["reasoning"] == "a"
    assert server.choice(messages=[{"role": "user", "content": "<think>"}])["message"]["content"] == "a</think>b"
    message = server.choice(
        messages=[*HELLO, {"role": "assistant", "content": "<think>so"}], continue_final_message=True
    )["message"]
    assert (message["reasoning"], message["content"]) == ("a", "b")
    assert engine.requests[-1]["input_ids"][-3:] == tokens("<think>so")


def test_special_tokens_and_stop_tokens(server, engine, tokens):
    (box,) = tokens("<|box|>")
    engine.play(Script(tokens("a", box, "b", box)))
    assert server.choice()["message"]["content"] == "ab"
    assert server.choice(skip_special_tokens=False)["message"]["content"] == "a<|box|>b"
    choice = server.choice(stop_token_ids=[box], no_stop_trim=True)
    assert (choice["message"]["content"], choice["matched_stop"], choice["stop_reason"]) == ("ab<|box|>", box, box)


def test_tool_choice_none_parses_no_call(server, ids):
    assert "<tool_call>" in server.choice(tools=TOOLS, tool_choice="none")["message"]["content"]


def test_the_tokenkeep_object_comes_unasked_only_with_warnings(server, ids):
    assert "tokenkeep" not in server.choice(tools=TOOLS)
    assert [warning["code"] for warning in server.choice(tools=TOOLS[:1])["tokenkeep"]["warnings"]] == ["unknown_tool"]


def test_models(server):
    (card,) = server.openai.models.list()
    assert (card.id, card.max_model_len) == ("scripted", CONTEXT)
    assert server.openai.models.retrieve("scripted") == card
    with pytest.raises(openai.NotFoundError, match="these exist: scripted"):
        server.openai.models.retrieve("org/other")


def test_other_servers_spellings(server, engine, tokens):
    ids = tokens("one two END more<|im_end|>")
    engine.play(Script(ids, step=10))
    kept, stop = ids[:-2], {"stop": "END"}
    choice = server.choice(**stop, **KEEP_ALL, top_logprobs=1, return_meta_info=True, return_tokens_as_token_ids=True)
    prompt, info = engine.requests[0]["input_ids"], choice["meta_info"]
    assert (choice["prompt_token_ids"], choice["response_token_ids"]) == (prompt, kept)
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == [f"token_id:{token}" for token in kept]
    assert info["output_token_logprobs"] == [[logprob(i, token), token, None] for i, token in enumerate(kept)]
    assert (info["completion_tokens"], len(info["output_top_logprobs"])) == (len(kept), len(kept))
    assert (info["finish_reason"], info["id"]) == ({"type": "stop", "matched": "END"}, engine.requests[0]["rid"])
    assert server.choice(return_prompt_token_ids=True).keys() & {"prompt_token_ids", "token_ids"} == {
        "prompt_token_ids"
    }

    nvext = {"extra_fields": ["completion_token_ids", "prompt_token_ids", "stop_reason"]}
    wanted = {"completion_token_ids": kept, "prompt_token_ids": prompt, "stop_reason": "END"}
    assert server.chat(**stop, nvext=nvext).json()["nvext"] == wanted
    engine.play(Script(ids, pause=0.002))
    *earlier, last = (chunk.get("nvext", {}) for chunk in events_of(server.chat(**stop, nvext=nvext, stream=True).text))
    assert {key for fields in earlier for key in fields} <= {"completion_token_ids"}
    assert (
        last | {"completion_token_ids": [t for f in [*earlier, last] for t in f.get("completion_token_ids", [])]}
        == wanted
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input_ids": [1, VOCAB_SIZE]}, "input_ids"),
        ({"input_ids": []}, "input_ids"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"stop_token_ids": [1], "ignore_eos": True}, "stop_token_ids"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
        ({"top_k": 2**31}, "top_k"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"lora_path": ["a", "b"]}, "lora_path"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"nvext": {"ignore_eos": True}}, "nvext.ignore_eos"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
        ({"return_routed_experts": True}, "return_routed_experts"),
        ({"return_meta_info": True, "stream": True}, "return_meta_info"),
        ({"n": 2, "nvext": {"extra_fields": ["stop_reason"]}}, "nvext.extra_fields"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "raise"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "messages[0].content"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs.tokenize"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "fly"}}}, "tool_choice"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "regex"),
        ({"continue_final_message": True}, "continue_final_message"),
        (
            {
                "continue_final_message": True,
                "tools": TOOLS,
                "messages": [*HELLO, {"role": "assistant", "content": "<tool_call>{"}],
            },
            "continue_final_message",
        ),
    ],
)
def test_a_bad_request_is_named_and_never_reaches_the_engine(server, engine, ids, fields, param):
    response = server.http.post("/v1/chat/completions", content=json.dumps({"messages": HELLO, **fields}))
    error = response.json()["error"]
    assert (response.status_code, error["param"], engine.requests) == (400, param, [])
    assert param in error["message"] and "context length" not in error["message"]


def test_unknown_and_null_fields_are_ignored(server, ids):
    assert server.choice(novelty=1, return_hidden_states=False, lora_path=None, n=None)["finish_reason"] == "stop"


@pytest.mark.parametrize(("end", "status"), [("400", 400), ("500", 502), ("503", 503), ("cut", 502), ("abort", 503)])
def test_an_engines_failure_is_an_error(server, engine, tokens, end, status):
    engine.play(Script(tokens("one two three"), end, pause=0.02))
    assert server.chat().status_code == status
    with pytest.raises(openai.APIError):
        next(
            chunk
            for chunk in server.openai.chat.completions.create(model="any", messages=HELLO, stream=True)
            if chunk.choices[0].finish_reason
        )


def test_an_allowed_abort_keeps_its_tokens(server, engine, tokens):
    engine.play(Script(ids := tokens("one two"), "abort"))
    choice = add_up(server.chat(allow_partial=True, stream=True, **KEEP_ALL).text)
    assert (choice["ids"], choice["last"]["finish_reason"], choice["last"]["tokenkeep"]["stop"]) == (ids, "abort", None)
