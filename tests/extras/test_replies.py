"""Experts, masks and scores are aligned with the kept tokens, however the reply is made."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from support.engine import (
    Script,
    alternatives,
    breaking,
    event,
    expert_rows,
    logprob,
    mask,
    mask_logprobs,
    token_scores,
)
from support.extras import ALL_EXTRAS, decode_experts, extras_of
from support.processes import HELLO, events_of, eventually, run
from tokenkeep.testing import Stream

BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "The capital of France is"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99},
}
ASKED = ALL_EXTRAS | {"return_token_ids": True}
both_ways = pytest.mark.parametrize("stream", [False, True])
every_route = pytest.mark.parametrize("route", BODIES)


def expected(prompt, ids, start=0, warnings=()):
    return {
        "prompt_token_ids": prompt,
        "ids": ids,
        "experts": expert_rows((prompt + ids)[:-1], start),
        "output_token_sampling_mask": [mask(*pair) for pair in enumerate(ids)],
        "output_token_sampling_logprobs": [logprob(*pair) / 2 for pair in enumerate(ids)],
        "output_token_ids_logprobs": [token_scores(position, [9, 7]) for position in range(len(ids))],
        "warnings": list(warnings),
    }


@pytest.fixture
def output(tokens):
    return tokens("<think>", " one", "</think>", " two", " END", " three", " four", "<|im_end|>")


def prompt_of(engine):
    return engine.requests[0]["input_ids"]


@every_route
@both_ways
@pytest.mark.parametrize(("step", "cumulative"), [(1, False), (3, False), (2, True)])
def test_each_is_aligned_with_the_tokens(moe, moe_engine, output, route, stream, step, cumulative):
    moe_engine.play(Script(output, step=step, cumulative=cumulative))
    response = moe.post(route, **BODIES[route], **ASKED, stream=stream, routed_experts_start_len=2)
    assert extras_of(response) == expected(prompt_of(moe_engine), output, start=2)


@every_route
@both_ways
def test_a_stop_string_cuts_them_and_asks_the_engine_for_its_experts(moe, moe_engine, output, route, stream):
    moe_engine.play(Script(output[:-1], "abort", awaits_abort=True))
    response = moe.post(route, **BODIES[route], **ASKED, stream=stream, stop="END")
    assert extras_of(response) == expected(prompt_of(moe_engine), output[:5])
    assert len(moe_engine.requests) == 1


def test_an_abort_that_the_engine_misses_is_sent_again(moe, moe_engine, output):
    moe_engine.play(Script(output[:5] + output[5:6] * 60, "length", pause=0.05, ignores_aborts=True))
    assert extras_of(moe.chat(**ASKED, stop="END")) == expected(prompt_of(moe_engine), output[:5])
    assert moe_engine.aborted.count(moe_engine.requests[0]["rid"]) > 1


def test_a_clients_abort_waits_for_experts_that_are_slow(moe, moe_engine, output):
    moe_engine.play(Script(output[:2], "abort", awaits_abort=True, pause=3))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(moe.chat, **ASKED, stream=True, rid="slow")
        eventually(lambda: moe_engine.events_sent)
        moe.post("/abort_request", rid="slow")
        assert extras_of(reply.result()) == expected(prompt_of(moe_engine), output[:2])


@both_ways
@pytest.mark.parametrize("step", [1, 8])
def test_a_stop_string_shortly_before_the_engines_own_end(moe, moe_engine, output, stream, step):
    moe_engine.play(Script(output, step=step))
    assert extras_of(moe.chat(**ASKED, stream=stream, stop="END")) == expected(prompt_of(moe_engine), output[:5])


@both_ways
def test_each_choice_has_its_own(moe, moe_engine, output, stream):
    moe_engine.play(lambda request: Script(output[request["sampling_params"]["sampling_seed"] % 2 * 3 :]))
    response = moe.chat(**ASKED, stream=stream, n=2, seed=0)
    found = [extras_of(response, index) for index in range(2)]
    assert sorted(each["ids"] for each in found) == sorted([output, output[3:]])
    assert found == [expected(prompt_of(moe_engine), each["ids"]) for each in found]


def test_experts_stand_where_sglang_has_them(moe, moe_engine, output):
    moe_engine.play(Script(output))
    plain = moe.chat(return_routed_experts=True).json()
    shape = plain["choices"][0]["tokenkeep"]["routed_experts_shape"]
    rows = expert_rows(prompt_of(moe_engine) + output[:-1])
    assert decode_experts(plain["sglext"]["routed_experts"], shape) == rows
    choice = moe.choice(return_routed_experts=True, return_meta_info=True)
    assert decode_experts(choice["meta_info"]["routed_experts"], shape) == rows
    last = events_of(moe.chat(return_routed_experts=True, stream=True).text)[-1]
    assert (last["choices"], last["sglext"]) == ([], plain["sglext"])


def test_masks_come_chunk_by_chunk(moe, moe_engine, output):
    moe_engine.play(Script(output, pause=0.01))
    response = moe.chat(return_sampling_mask=True, sampling_logprobs_mode="support", stream=True, return_token_ids=True)
    count = 0
    for choice in (each for chunk in events_of(response.text) for each in chunk["choices"] if "token_ids" in each):
        tokens, meta = list(enumerate(choice["token_ids"], count)), choice["meta_info"]
        count += len(tokens)
        assert meta == {
            "output_token_sampling_mask": [mask(*pair) for pair in tokens],
            "output_token_sampling_logprobs": [mask_logprobs(*pair) for pair in tokens],
            "output_token_sampling_mask_length": count,
        }
    assert count == len(output)


@both_ways
@pytest.mark.parametrize("breaks", [{1: "abort"}, {3: "abort", 4: "abort"}, {0: "abort", 6: "abort"}])
def test_they_are_joined_over_aborts_and_no_expert_is_fetched_twice(moe, moe_engine, output, stream, breaks):
    moe_engine.play(breaking(Script(output), breaks))
    assert extras_of(moe.chat(**ASKED, stream=stream)) == expected(prompt_of(moe_engine), output)
    last = moe_engine.requests[-1]
    assert last["routed_experts_start_len"] == len(last["input_ids"]) - 1


def test_an_engine_that_dies_takes_its_experts_with_it(moe, moe_engine, output):
    moe_engine.play(breaking(Script(output), {3: "cut"}))
    found = extras_of(moe.chat(**ASKED, stream=True))
    assert found == expected(prompt_of(moe_engine), output, warnings=["experts_recomputed"])


@both_ways
@pytest.mark.parametrize(
    ("sent", "end", "fields"),
    [(6, "cut", {"stop": "END"}), (6, "abort", {"stop": "END"}), (5, "abort", {"max_tokens": 5})],
)
def test_experts_that_are_lost_after_the_outputs_end_are_computed_again(
    moe, moe_engine, home, output, stream, sent, end, fields
):
    lost = Script(output[:sent], end, omitted=("routed_experts",))
    moe_engine.play(lost, Script([], "503"), Script([9], "length"))
    response = moe.chat(**ASKED, **fields, stream=stream)
    assert extras_of(response) == expected(prompt_of(moe_engine), output[:5], warnings=["experts_recomputed"])
    assert moe_engine.requests[-1]["input_ids"] == prompt_of(moe_engine) + output[:4]
    replayed = run("replay", recording_of(home, response), *["--stream"] * stream).stdout
    assert extras_of(httpx.Response(200, headers=response.headers, text=replayed)) == extras_of(response)


def test_only_the_lost_experts_are_computed_again(moe, moe_engine, output):
    moe_engine.play(Script(output[:2], "abort"), Script(output[2:5], "cut", first_position=2), Script([9], "length"))
    found = extras_of(moe.chat(**ASKED, max_tokens=5, stream=True))
    assert found == expected(prompt_of(moe_engine), output[:5], warnings=["experts_recomputed"])
    assert moe_engine.requests[-1]["routed_experts_start_len"] == len(prompt_of(moe_engine)) + 1


@pytest.mark.parametrize("fields", [{"allow_partial": True}, {"stop": "END"}])
def test_an_abort_that_loses_experts_does_not_blame_the_engines_flags(strict, moe_engine, output, fields):
    moe_engine.play(Script(output[:6], "abort", omitted=("routed_experts",)))
    response = strict.chat(**ASKED, **fields)
    assert (response.status_code, "experts are lost" in response.json()["error"]["message"]) == (503, True)


def test_a_client_that_resumes_gets_the_rest(moe, moe_engine, output):
    moe_engine.play(Script(output[:3], "abort"), Script(output[3:], first_position=3))
    first = extras_of(moe.chat(**ASKED, allow_partial=True))
    rest = extras_of(moe.chat(**ASKED, resume_token_ids=first["ids"]))
    whole = expected(prompt_of(moe_engine), output)
    assert all(first[key] + rest[key] == whole[key] for key in whole.keys() - {"prompt_token_ids", "warnings"})


@pytest.mark.parametrize("stop", [None, "END"])
@pytest.mark.parametrize(
    "key",
    [
        *("routed_experts", "output_token_sampling_mask", "output_token_sampling_logprobs"),
        *("output_token_ids_logprobs", "input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs"),
    ],
)
def test_one_that_the_engine_leaves_out_is_an_error(strict, moe_engine, output, key, stop):
    moe_engine.play(Script(output, omitted=(key,)))
    response = strict.chat(**ASKED, prompt_logprobs=1, stop=stop)
    assert (response.status_code, "omitted" in response.json()["error"]["message"]) == (502, True)


@every_route
@both_ways
@pytest.mark.parametrize("start", [0, 3])
def test_a_teachers_scores_in_vllms_shape(moe, moe_engine, output, route, stream, start):
    moe_engine.play(Script(output))
    fields = {"logprob_start_len": start} if start else {}
    found = extras_of(moe.post(route, **BODIES[route], **fields, prompt_logprobs=2, stream=stream))
    prompt = prompt_of(moe_engine)
    assert moe_engine.requests[0]["logprob_start_len"] == start
    assert found["prompt_logprobs"][: start + 1] == [None] * (start + 1)
    scored = [
        [(int(token), each["logprob"], each["rank"]) for token, each in entry.items()]
        for entry in found["prompt_logprobs"][start + 1 :]
    ]
    assert scored == [
        [(token, score, rank) for rank, (score, token, _) in enumerate(alternatives(position, prompt[position], 2), 1)]
        for position in range(start + 1, len(prompt))
    ]


@both_ways
def test_a_teachers_scores_in_sglangs_shape(moe, moe_engine, stream):
    moe_engine.play(Script([], "length"))
    fields = {"logprob_start_len": 2, "token_ids_logprob": [9, 7], "logprobs": 1, "max_tokens": 0}
    found = extras_of(moe.post("/v1/completions", prompt=[5, 6, 7, 8], stream=stream, **fields))
    assert found["input_token_logprobs"] == [[None, 7, None], [logprob(3, 8), 8, None]]
    assert found["input_top_logprobs"] == [None, alternatives(3, 8, 1)]
    assert found["input_token_ids_logprobs"] == [None, token_scores(3, [9, 7])]


def test_the_prompt_and_the_output_may_differ_in_alternatives(moe, moe_engine, output):
    moe_engine.play(Script(output))
    for of_prompt, of_output in (3, 1), (1, 3), (0, 2), (2, 0):
        reply = moe.chat(prompt_logprobs=of_prompt, logprobs=True, top_logprobs=of_output).json()
        assert {len(entry) for entry in reply["prompt_logprobs"][1:]} == {max(1, of_prompt)}
        assert {len(entry["top_logprobs"]) for entry in reply["choices"][0]["logprobs"]["content"]} == {of_output}


@both_ways
@pytest.mark.parametrize("partial", [False, True])
def test_an_abort_before_the_prompt_is_scored_is_no_fault(strict, moe_engine, stream, partial):
    moe_engine.play(Script([], "abort", omitted=("input_token_logprobs", "input_top_logprobs", "prompt_tokens")))
    response = strict.chat(prompt_logprobs=1, allow_partial=partial, stream=stream)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_aborted")


def test_echo_has_no_scores_before_their_start(moe, moe_engine):
    moe_engine.play(Script([], "length"))
    reply = moe.post("/v1/completions", prompt=[5, 6, 7, 8], echo=True, logprobs=1, logprob_start_len=2, max_tokens=0)
    assert reply.json()["choices"][0]["logprobs"]["token_logprobs"] == [None, None, None, logprob(3, 8)]


@pytest.mark.parametrize(
    "fields",
    [
        {"token_ids_logprob": [640]},
        {"token_ids_logprob": [-1]},
        {"token_ids_logprob": [1] * 1025},
        {"token_ids_logprob": [9], "max_tokens": 0},
        {"prompt_logprobs": -1},
        {"logprob_start_len": 999},
        {"routed_experts_start_len": 999, "return_routed_experts": True},
        {"sampling_logprobs_mode": "support"},
    ],
)
def test_a_bad_field_is_named_and_reaches_no_engine(moe, moe_engine, fields):
    moe_engine.play()
    response = moe.chat(**fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
    assert moe_engine.requests == []


def test_a_dense_model_has_no_experts(server):
    error = server.chat(return_routed_experts=True).json()["error"]
    assert (error["param"], "no experts" in error["message"]) == ("return_routed_experts", True)


def test_a_request_for_none_of_them_fetches_none(moe, moe_engine, output):
    moe_engine.play(Script(output))
    assert moe.choice(logprobs=True).keys().isdisjoint({"meta_info", "tokenkeep"})
    assert moe_engine.requests[0].keys() == {
        *("input_ids", "sampling_params", "rid", "stream", "return_logprob", "top_logprobs_num", "logprob_start_len")
    }


def recording_of(home, response):
    def whole():
        found = list((home / "recordings").rglob(f"*{response.headers['x-request-id']}*.jsonl"))
        return found and '"end"' in found[0].read_text() and found[0]

    return eventually(whole)


@pytest.mark.parametrize("fields", [{}, {"stop": "END"}, {"prompt_logprobs": 2, "logprob_start_len": 1}])
@pytest.mark.parametrize("step", [[], ["--step", 2]])
def test_a_recording_with_them_is_version_2_and_replays(moe, moe_engine, home, output, fields, step):
    moe_engine.play(breaking(Script(output), {2: "abort"}))
    response = moe.chat(**ASKED, **fields)
    path = recording_of(home, response)
    assert json.loads(path.read_text().split("\n")[0])["tokenkeep_recording"] == 2
    replayed = httpx.Response(200, headers=response.headers, text=run("replay", path, *step).stdout)
    assert extras_of(replayed) == extras_of(response)


def test_a_recording_has_the_experts_that_an_abort_brought(moe, moe_engine, home, output):
    moe_engine.play(Script(output[:-1], "abort", awaits_abort=True))
    response = moe.chat(**ASKED, stop="END")
    assert json.loads(run("replay", recording_of(home, response)).stdout) == response.json()


def test_a_released_recording_of_version_2_gives_its_reply():
    data = Path(__file__).parent.parent / "data"
    replayed = run("replay", data / "recordings/version-2.jsonl").stdout
    assert json.loads(replayed) == json.loads((data / "replies/version-2.json").read_text())
    read = Stream.load(data / "recordings/version-2.jsonl").assert_laws()
    assert read.columns["sampling_mask"] == [mask(*pair) for pair in enumerate(read.ids)]


def test_a_recording_without_them_is_version_2_too(moe, moe_engine, home, output):
    moe_engine.play(Script(output))
    path = recording_of(home, moe.post("/v1/completions", prompt="one two", echo=True, logprobs=2))
    assert json.loads(path.read_text().split("\n")[0])["tokenkeep_recording"] == 2


@pytest.mark.parametrize("given", ["generate", "chat", None])
def test_a_capture_shows_them(moe_engine, output, tmp_path, given):
    prompt = [5, 6, 7]
    chat = ALL_EXTRAS | {"input_ids": prompt, "routed_experts_start_len": 1, "logprob_start_len": 2}
    sent = chat | {"sampling_params": {}, "return_logprob": True, "top_logprobs_num": 0}
    captured = event(sent | {"sampling_logprobs_mode": "selected"}, Script(output), 0, len(output), last=True)
    (tmp_path / "capture").write_text(json.dumps(captured))
    (tmp_path / "request").write_text(json.dumps(chat if given == "chat" else sent))
    request = ["--request", tmp_path / "request"] if given else []
    printed = run("replay", tmp_path / "capture", "--model", moe_engine.model, *request).stdout
    wanted = expected(prompt, output, start=1)
    if given:
        wanted |= {"input_token_logprobs": [[None, 7, None]], "input_token_ids_logprobs": [None]}
    else:
        del wanted["prompt_token_ids"], wanted["experts"]
    assert extras_of(httpx.Response(200, json=json.loads(printed))) == wanted
