import json
import re
import runpy
import shutil
from itertools import pairwise
from pathlib import Path

import datasets
import httpx
import jsonschema
import pytest
from openai.resources.chat import Completions
from transformers import AutoTokenizer

from live.conftest import tell
from support.docs import blocks
from support.models import TOOLS, VOCAB_SIZE
from support.processes import HELLO, KEEP_ALL, add_up, run, scores, serving
from tokenkeep_frontend.model.grammars import rules
from tokenkeep_frontend.settings import DEFAULT_MODEL

TURN = '<think>\nI need the time.\n</think>\n\ntea 🍵\n<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lyon"]}, "sure": {"type": "boolean"}},
    "required": ["city", "sure"],
    "additionalProperties": False,
}


def forcing(ids):
    return json.dumps({"type": "structural_tag", "format": rules.sequence(*map(rules.token, ids))})


@pytest.fixture
def brief(tokens):
    """Random weights would reason, and pad their JSON, for hundreds of tokens."""
    bias = {tokens("</think>")[0]: 4, **dict.fromkeys(tokens(" ", "\n", "\t", "\n\n", "\r"), -3)}
    return {
        "chat_template_kwargs": {"open_thinking": True},
        "min_p": 0,
        "top_k": -1,
        "logit_bias": bias,
        "max_tokens": 600,
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("constraint", [{}, {"regex": "ok 🍵 한글"}])
def test_the_openai_client_gets_what_generate_gives(smol, smol_engine, stream, constraint):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    extra = {"return_token_ids": True, **constraint}
    reply = smol.openai.chat.completions.create(
        model="any", messages=messages, temperature=0, max_tokens=32, logprobs=True, stream=stream, extra_body=extra
    )
    chunks = list(reply) if stream else [reply]
    entries = [entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    sampling = {"temperature": 0, "max_new_tokens": 32, **constraint}
    body = {"input_ids": chunks[0].prompt_token_ids, "sampling_params": sampling, "return_logprob": True}
    direct = httpx.post(f"{smol_engine}/generate", json=body, timeout=300, trust_env=False).json()

    assert [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", [])] == direct["output_ids"]
    assert [entry.token_id for entry in entries] == direct["output_ids"] and entries[-1].token == "<|im_end|>"
    # The second run finds the prompt cached, which rounds differently.
    wanted = [logprob for logprob, _, _ in direct["meta_info"]["output_token_logprobs"]]
    assert [entry.logprob for entry in entries] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_turn_of_reasoning_and_a_call_comes_through_whole(tiny, tokens, stream):
    fields = {"tools": TOOLS, "structural_tag": forcing(tokens(TURN)), **KEEP_ALL}
    if stream:
        got = add_up(tiny.chat(stream=True, **fields).text)
        got = got["reasoning"], got["content"], list(got["calls"].values()), got["ids"], got["entries"]
    else:
        choice = tiny.choice(**fields)
        message, entries = choice["message"], choice["logprobs"]["content"]
        got = (
            message["reasoning"],
            message["content"],
            [c["function"] for c in message["tool_calls"]],
            choice["token_ids"],
            entries,
        )
    assert got[:4] == (
        "I need the time.",
        "tea 🍵",
        [{"name": "run", "arguments": '{"cmd": "ls"}'}],
        tokens(TURN, "<|im_end|>"),
    )
    assert [token for token, _ in scores(got[4])] == got[3]


def test_a_stop_string_cuts_a_live_stream(tiny, tokens):
    choice = tiny.choice(structural_tag=forcing(tokens(" one two END" + " word" * 50)), stop="o E", **KEEP_ALL)
    assert (choice["message"]["content"], choice["token_ids"]) == (" one tw", tokens(" one two END"))


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "run"}}])
def test_a_forced_call_is_valid_after_reasoning(tiny, brief, tokens, tool_choice):
    choices = tiny.chat(
        tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False, n=4, **brief, **KEEP_ALL
    ).json()["choices"]
    for choice in choices:
        call_span = next(span for span in choice["tokenkeep"]["spans"] if span["kind"] == "tool_call")
        assert tokens("</think>")[0] in choice["token_ids"][: call_span["tokens"][0]]
        (call,) = choice["message"]["tool_calls"]
        (tool,) = (tool["function"] for tool in TOOLS if tool["function"]["name"] == call["function"]["name"])
        jsonschema.validate(json.loads(call["function"]["arguments"]), tool["parameters"])
        assert tool_choice == "required" or tool["name"] == "run"
        assert (choice["finish_reason"], choice["tokenkeep"]["warnings"]) == ("tool_calls", [])
        assert choice["token_ids"][-2:] == tokens("</tool_call><|im_end|>")


@pytest.mark.parametrize("thinking", [{"open_thinking": True}, {}, {"enable_thinking": False}])
def test_a_json_schema_is_valid_after_reasoning(tiny, brief, thinking):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    for choice in tiny.chat(response_format=response_format, n=3, **brief | {"chat_template_kwargs": thinking}).json()[
        "choices"
    ]:
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


@pytest.mark.parametrize("constraint", [{"regex": "yes|no"}, {"ebnf": 'root ::= "yes" | "no"'}])
@pytest.mark.parametrize("opened", [False, True])
def test_regex_and_ebnf_constrain_the_answer(tiny, brief, constraint, opened):
    fields = brief | {"chat_template_kwargs": {"open_thinking": opened}}
    assert tiny.choice(**constraint, **fields)["message"]["content"] in ("yes", "no")


def test_the_documented_tool_loop_extends_its_prompts_exactly(tiny, brief, tmp_path, monkeypatch):
    """Runs the program in the docs, over random weights, and watches its requests."""
    replies, create = [], Completions.create

    def watched(client, **fields):
        fields["extra_body"] = {
            **brief,
            **fields["extra_body"],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        }
        replies.append(create(client, **fields))
        return replies[-1]

    monkeypatch.setattr(Completions, "create", watched)
    (loop,) = blocks("reference/weights.md", "Carrying the tokens yourself")
    (program := tmp_path / "loop.py").write_text(loop.text.replace("http://127.0.0.1:8000", tiny.url))
    result = runpy.run_path(str(program))

    assert len(replies) == 3
    for earlier, later in pairwise(replies):
        prefix = earlier.prompt_token_ids + earlier.choices[0].token_ids
        assert later.prompt_token_ids[: len(prefix)] == prefix
        added = tiny.post("/detokenize", tokens=later.prompt_token_ids[len(prefix) - 1 :]).json()["text"]
        assert re.fullmatch(
            r"<\|im_end\|>\n<\|im_start\|>tool\n[^<]+<\|im_end\|>\n<\|im_start\|>assistant\n<think>\n", added
        )
    sampled = [(entry.token_id, entry.logprob) for reply in replies for entry in reply.choices[0].logprobs.content]
    columns = zip(result["ids"], result["logprobs"], result["loss_mask"], strict=True)
    assert [(token, logprob) for token, logprob, trained in columns if trained] == sampled


def test_refusals_are_400s_and_the_engine_lives_on(tiny):
    assert tiny.chat(regex="(", stream=True).status_code == 400
    assert tiny.chat(input_ids=[VOCAB_SIZE]).status_code == 400
    edges = {"top_k": 2**30, "temperature": 100, "repetition_penalty": 0.001, "top_p": 1e-30, "seed": -(2**63)}
    assert len(tiny.choice(max_tokens=8, ignore_eos=True, top_logprobs=128, **KEEP_ALL, **edges)["token_ids"]) == 8
    assert tiny.http.get("/health").status_code == 200


def test_an_abort_keeps_its_tokens_if_allowed(plain_engine):
    with serving("--backend", plain_engine) as server:
        body = {"messages": HELLO, "stream": True, "ignore_eos": True, "allow_partial": True, **KEEP_ALL}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            parts = response.iter_text()
            text = next(parts)
            tell(f"{plain_engine}/abort_request", abort_all=True)
            choice = add_up(text + "".join(parts))
    assert choice["last"]["finish_reason"] == "abort" and choice["ids"] == [
        token for token, _ in scores(choice["entries"])
    ]


def test_the_engines_own_tokenizer_route_shows_a_mismatch(smol_engine, tiny_folder):
    result = run("serve", "--backend", smol_engine, "--model", tiny_folder, "--port", 0)
    assert result.returncode == 2 and "differs from the engine's" in result.stderr


def test_the_engines_own_tokenizer_route_shows_a_match(smol_engine, tmp_path):
    """`transformers` saves the pre-tokenizer that it put in place of the model's own."""
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(tmp_path)
    with serving("--backend", smol_engine, "--model", tmp_path) as server:
        assert "cannot show" not in server.log() and server.chat(max_tokens=1).status_code == 200
        assert "tokenize text differently" in server.log()


def test_inspect_shows_what_sglangs_own_route_loses_and_we_keep(smol, smol_engine):
    theirs, ours = (
        run("inspect", "--url", url, "--fields", '{"regex": "ok 🍵"}', "--json") for url in (smol_engine, smol.url)
    )
    assert "missing_logprobs" in [finding["code"] for finding in json.loads(theirs.stdout)["findings"]]
    assert (ours.returncode, json.loads(ours.stdout)["findings"]) == (0, [])


def test_exported_episodes_load_as_they_are(tmp_path):
    store = shutil.copy(Path(__file__).parents[1] / "data/episodes/format-1.db", tmp_path)
    assert run("episodes", store, "--export", tmp_path / "rows.jsonl").returncode == 0
    # Types are taken from the first chunk, which here is one row.
    rows = datasets.load_dataset(
        "json",
        data_files=str(tmp_path / "rows.jsonl"),
        cache_dir=str(tmp_path / "cache"),
        split="train",
        chunksize=1000,
    )
    assert list(rows["reward"]) == [0.5, 0.5, 0.5, None]
    assert all(len(row["input_ids"]) == len(row["loss_mask"]) == len(row["logprobs"]) for row in rows)


def test_a_collected_dataset_loads_as_it_is(plain_engine, tmp_path):
    lines = [
        {"id": 7, "prompt": "one"},
        {"prompt": "two", "tools": json.dumps(TOOLS)},
        {"broken": True},
        {"prompt": "one"},
    ]
    (source := tmp_path / "questions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = run(
        "collect", source, "--out", tmp_path / "out", "--backend", plain_engine, "--max-tokens", 12, "--logprobs"
    )
    assert result.returncode == 1, result.stderr
    folder, cache = str(tmp_path / "out/questions"), str(tmp_path / "cache")
    for arguments in {"path": folder}, {"path": "json", "data_dir": folder}, {"path": str(tmp_path / "out")}:
        rows = datasets.load_dataset(**arguments, cache_dir=cache, split="train")
        assert sorted(rows["sample_id"]) == ["2", "4", "7"]
        assert all(row["input_ids"][row["prompt_tokens"] :] == row["output_ids"] for row in rows)
        assert [len(row["logprobs"]) for row in rows] == [sum(row["loss_mask"]) for row in rows]
