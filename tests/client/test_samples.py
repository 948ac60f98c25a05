"""Samples hold what the episode's JSON does, and `pad` loses none of it."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

from support.episodes import HELLO
from support.histories import TOOLS, say
from support.vision import picture, png
from tokenkeep.client import pad

COLUMNS = {"top_logprobs": 2, "routed_experts": True, "sampling_mask": True}
ALL_ROLES = "main", "subagent", "side", "discarded"
NEXT = say("user", "And now?")


@pytest.fixture
def branched(plain, chat):
    """Three samples. The last shares a turn with the second, and through it one with the first."""
    with plain.episode(columns=COLUMNS, sampling={"top_k": 5}) as rollout:
        first = chat(rollout)
        chat(rollout, [*first, NEXT], "one")
        second = chat(rollout, [*first, say("user", "Or else?")], "two")
        chat(rollout, [*second, NEXT], "three and four")
        chat(rollout, [*second, say("user", "Then?")], "five")
        return rollout.finish(0.1)


@pytest.fixture
def simple(plain, chat):
    with plain.episode() as rollout:
        chat(rollout)
        return rollout.finish()[0]


def test_samples_and_their_batch_hold_what_json_does(branched, keeping):
    expected = keeping.http.get(f"/episodes/{branched[0].episode_id}").json()["samples"]
    batch = pad(iter(branched), pad_id=7)
    assert [len(sample.turns) for sample in branched] == [2, 3, 3]
    assert batch.keys() == {"input_ids", "attention_mask", "loss_mask", "logprobs", "reward", *branched[0].columns}
    assert batch["reward"].tolist() == [0.1] * 3
    for row, (sample, wanted) in enumerate(zip(branched, expected, strict=True)):
        assert [getattr(sample, key) for key in ("turns", "branch", "role")] == [
            wanted[key] for key in ("turns", "branch", "role")
        ]
        length, width = len(wanted["input_ids"]), batch["input_ids"].shape[1]
        assert batch["attention_mask"][row].tolist() == [1] * length + [0] * (width - length)
        assert batch["input_ids"][row].tolist() == wanted["input_ids"] + [7] * (width - length)
        for key in "loss_mask", "logprobs", "routed_experts", "sampling_logprobs":
            assert batch[key][row, :length].tolist() == wanted[key] and not batch[key][row, length:].any()
        for key in "top_token_ids", "top_logprobs":
            assert batch[key][row, :length].tolist() == [each or [0, 0] for each in wanted[key]]
        masks = [[token for token in each if token != -1] for each in batch["sampling_mask"][row].tolist()]
        assert masks == wanted["sampling_mask"] + [[]] * (width - length)


def test_a_sample_is_cut_at_its_first_trained_token(branched):
    sample = branched[2]
    start, end = sample.turns[-1]["tokens"]
    assert sample.split() == {
        "prompt_ids": sample.input_ids[:start].tolist(),
        "completion_ids": sample.input_ids[start:].tolist(),
        "loss_mask": [1] * (end - start),
        "logprobs": sample.logprobs[start:].tolist(),
        "weight_version": [sample.turns[-1]["weight_versions"][0]["version"]] * (end - start),
    }
    assert {type(each) for each in branched[0].split()["loss_mask"]} == {int}
    assert replace(sample, loss_mask=np.zeros(end, bool)).split()["completion_ids"] == []


def test_each_token_has_its_version(simple):
    spans = [{"version": "9", "tokens": [1, 2]}, {"version": "step-10", "tokens": [2, 4]}]
    sample = replace(simple, turns=[{"weight_versions": spans}])
    assert sample.weight_version.tolist() == ["", "9", "step-10", "step-10"] + [""] * (len(sample.input_ids) - 4)


def test_pytorch_can_take_the_arrays_and_a_sample_can_be_pickled(branched):
    for sample in branched:
        for array in sample.input_ids, sample.loss_mask, sample.logprobs, *sample.columns.values():
            assert array.flags.writeable and array.flags.aligned and array.dtype.isnative
    assert pickle.loads(pickle.dumps(branched[1])).split() == branched[1].split()


def test_images(plain, chat, simple):
    parts = [{"type": "image_url", "image_url": {"url": picture(width)}} for width in (32, 48)]
    with plain.episode() as rollout:
        chat(rollout, [say("user", parts)])
        (sample,) = rollout.finish()
    assert (sample.images, sample.columns, simple.images) == ([png(32), png(48)], {}, [])
    assert [end - start for start, end in sample.image_tokens] == [2, 3]
    assert pad([simple, sample])["image_tokens"].tolist() == [[[0, 0], [0, 0]], sample.image_tokens.tolist()]


def test_side_and_discarded_samples_come_only_if_asked_for(client, chat):
    with client.episode() as rollout:
        chat(rollout, HELLO, "lost", tools=TOOLS)
        chat(rollout, [*chat(rollout, HELLO, "kept", tools=TOOLS), NEXT], tools=TOOLS)
        chat(rollout, [say("user", "A title?")])
        chat(rollout, [say("user", "Search.")], headers={"x-tokenkeep-agent": "finder"})
        assert [(each.role, each.agent) for each in rollout.finish(1)] == [("main", None), ("subagent", "finder")]
        assert [each.role for each in rollout.finish(roles=ALL_ROLES)] == ["discarded", "main", "side", "subagent"]
    assert [each.role for each in client.samples(rollout.id, roles=["side"])] == ["side"]
    for roles in "main", ["mian"], "":
        with pytest.raises(ValueError, match="roles must be a list of some of main"):
            rollout.finish(roles=roles)


def test_a_null_reward_is_nan(simple):
    null, zero = pad([simple, replace(simple, reward=0.0)])["reward"]
    assert math.isnan(null) and zero == 0


def test_experts_take_the_widest_type(simple):
    rows = [np.full((len(simple.input_ids), 1, 1), value, kind) for value, kind in ((3, np.uint8), (300, np.int16))]
    batch = pad([replace(simple, columns={"routed_experts": each}) for each in rows])
    assert batch["routed_experts"][:, 0, 0, 0].tolist() == [3, 300]


def test_what_cannot_be_padded(simple):
    narrow, wide = (replace(simple, columns={"top_logprobs": np.zeros((5, width))}) for width in (2, 3))
    with pytest.raises(ValueError, match="no samples"):
        pad([])
    with pytest.raises(ValueError, match=f"the column top_logprobs, but those of {simple.episode_id} do not"):
        pad([simple, wide])
    with pytest.raises(ValueError, match=r"top_logprobs has the shape \(2,\) in one sample and \(3,\)"):
        pad([narrow, wide])
