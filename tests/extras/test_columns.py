"""An episode's columns, in JSON, in safetensors and in exported rows."""

import json

import numpy as np
import pytest
from safetensors import safe_open

from support.engine import Script, breaking, expert_rows, logprob, mask, mask_logprobs
from support.episodes import HELLO, Rollout, answering, calling
from support.extras import extras_of
from support.histories import say
from support.processes import run
from support.stores import sql

COLUMNS = {"routed_experts": True, "sampling_mask": True, "top_logprobs": 2}
NO_EXPERTS = [[0, 0], [0, 0]]


@pytest.fixture
def rollout(moe, moe_engine, tokens):
    rollout = Rollout(moe.http, moe_engine, tokens)
    rollout.put(columns=COLUMNS).raise_for_status()
    return rollout


@pytest.fixture
def branched(rollout):
    history = rollout.turn(HELLO, calling("ls"), "responses")
    longer = rollout.turn(history, answering("one"), "messages", stream=True)
    rollout.turn([*longer, say("user", "more")], answering("two"))
    rollout.turn(history, answering("three"))
    return rollout


def check_columns(sample):
    assert sample["routed_experts"] == [*expert_rows(sample["input_ids"][:-1]), NO_EXPERTS]
    masks, logprobs = [[]] * len(sample["input_ids"]), [0.0] * len(sample["input_ids"])
    for start, end in (turn["tokens"] for turn in sample["turns"] if sample["loss_mask"][turn["tokens"][0]]):
        sampled = list(enumerate(sample["input_ids"][start:end]))
        masks[start:end] = [mask(*pair) for pair in sampled]
        logprobs[start:end] = [logprob(*pair) / 2 for pair in sampled]
    assert (sample["sampling_mask"], sample["sampling_logprobs"]) == (masks, logprobs)


def test_columns_are_aligned_in_every_branch(branched):
    assert branched.shape() == [(3,), (2, "resampled", 3)]
    for sample in branched.samples():
        check_columns(sample)


def test_only_a_turns_new_experts_are_fetched(rollout, moe_engine):
    history = rollout.turn(HELLO, calling("ls"))
    (first,) = rollout.samples()
    rollout.turn(history, answering("one"))
    assert moe_engine.requests[0]["routed_experts_start_len"] == len(first["input_ids"]) - 1


def test_a_stop_string_and_a_break_leave_no_gap(rollout, moe_engine, tokens):
    ids = tokens(" one", " two", " END", " three", " four")
    moe_engine.play(breaking(Script(ids, "length"), {1: "abort"}))
    message = rollout.send(HELLO, stop="END").json()["choices"][0]["message"]
    rollout.generations.append((moe_engine.requests[0]["input_ids"], ids[:3]))
    rollout.turn([*HELLO, message, say("user", "more")], answering("two"))
    (sample,) = rollout.samples()
    check_columns(sample)


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_harness_sees_none_of_them(rollout, dialect, stream):
    text = rollout.sample(HELLO, answering("one"), dialect, stream=stream).text
    assert not any(word in text for word in ("experts", "mask", "meta_info", "tokenkeep"))


def test_a_harness_that_asks_gets_its_own_and_the_trainers_stay(rollout, moe_engine, tokens):
    history = rollout.turn(HELLO, calling("ls"), return_routed_experts=True, routed_experts_start_len=5)
    asked = {"return_routed_experts": True, "routed_experts_start_len": 2}
    asked |= {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
    found, ids = extras_of(rollout.sample(history, answering("one"), **asked)), tokens(answering("one"))
    assert found["experts"] == expert_rows(moe_engine.requests[0]["input_ids"] + ids[:-1], 2)
    assert found["output_token_sampling_logprobs"] == [mask_logprobs(*pair) for pair in enumerate(ids)]
    check_columns(*rollout.samples())


def test_a_retry_generates_nothing(rollout, moe_engine):
    first = rollout.sample(HELLO, answering("one"))
    again = rollout.send(HELLO, headers={"x-stainless-retry-count": "1"})
    assert (again.json(), len(moe_engine.requests)) == (first.json(), 1)


def test_safetensors_hold_what_json_does(branched, tmp_path):
    response = branched.http.post(f"{branched.url}/finish?format=safetensors", json={"reward": 0.5})
    assert response.content == branched.http.get(branched.url, params={"format": "safetensors"}).content
    (tmp_path / "file").write_bytes(response.content)
    episode = branched.http.get(branched.url).json()
    with safe_open(tmp_path / "file", "numpy") as file:
        first, second = episode["samples"]
        rest = [
            {"turns": first["turns"], "branch": None, "shared": None},
            {"turns": second["turns"][1:], "branch": second["branch"], "shared": {"sample": 0, "turns": 1}},
        ]
        rest = [rest[0] | {"role": "main", "agent": None}, rest[1] | {"role": "discarded", "agent": None}]
        assert json.loads(file.metadata()["episode"]) == episode | {"samples": rest}
        for number, sample in enumerate(episode["samples"]):
            for key in "input_ids", "loss_mask", "logprobs", "routed_experts", "sampling_logprobs":
                assert file.get_tensor(f"{number}.{key}").tolist() == sample[key]
            for key in "top_token_ids", "top_logprobs":
                assert file.get_tensor(f"{number}.{key}").tolist() == [row or [0, 0] for row in sample[key]]
            ends = file.get_tensor(f"{number}.sampling_mask_sizes").cumsum()[:-1]
            masks = np.split(file.get_tensor(f"{number}.sampling_mask"), ends)
            assert [each.tolist() for each in masks] == sample["sampling_mask"]


def test_experts_have_the_smallest_type_that_fits(rollout, tmp_path):
    def dtype():
        (tmp_path / "file").write_bytes(rollout.http.get(rollout.url, params={"format": "safetensors"}).content)
        with safe_open(tmp_path / "file", "numpy") as file:
            return file.get_tensor("0.routed_experts").dtype

    history = rollout.turn(HELLO, answering("one"), tools=[])
    assert dtype() == np.uint8
    rollout.turn([*history, say("user", "more " * 60)], answering("two"), tools=[])
    assert dtype() == np.int16


def test_an_episode_without_turns_is_a_file_without_tensors(rollout, tmp_path):
    (tmp_path / "file").write_bytes(rollout.http.get(rollout.url, params={"format": "safetensors"}).content)
    with safe_open(tmp_path / "file", "numpy") as file:
        assert (file.keys(), json.loads(file.metadata()["episode"])["samples"]) == ([], [])


def test_an_unknown_format_finishes_nothing(rollout):
    response = rollout.http.post(f"{rollout.url}/finish?format=npz")
    assert (response.status_code, response.json()["error"]["param"]) == (400, "format")
    assert rollout.http.get(rollout.url).json()["status"] == "open"


def test_exported_rows_have_the_columns_or_empty_lists(branched, moe, moe_engine, tokens, moe_store, tmp_path):
    plain = Rollout(moe.http, moe_engine, tokens)
    plain.turn(HELLO, answering("one"))
    assert run("episodes", moe_store, "--export", tmp_path / "rows").returncode == 0
    rows = {row["sample_id"]: row for row in map(json.loads, (tmp_path / "rows").read_text().splitlines())}
    for key in "routed_experts", "sampling_mask", "sampling_logprobs":
        assert rows[f"{branched.id}/1"][key] == branched.samples()[1][key]
        assert rows[f"{plain.id}/0"][key] == []


@pytest.mark.parametrize("damage", ["DELETE FROM arrays", "UPDATE arrays SET bytes = :short"])
def test_a_damaged_column_is_an_error(rollout, moe_store, damage):
    rollout.turn(HELLO, answering("one"))
    sql(moe_store, f"{damage} WHERE turn = (SELECT max(key) FROM turns)", short=b"1")
    assert "damaged" in rollout.http.get(rollout.url).json()["error"]["message"]
    rollout.http.delete(rollout.url).raise_for_status()
