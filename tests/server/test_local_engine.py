import pytest
import torch
from transformers import AutoModelForCausalLM

from support import models
from support.docs import run_example
from support.extras import extras_of
from support.models import TOOLS
from support.processes import KEEP_ALL, add_up, serving


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return models.add_weights(models.byte_level(tmp_path_factory.mktemp("weights")))


@pytest.fixture(scope="module")
def local(weights):
    with serving("--model", weights, "--episodes", weights / "episodes.db") as server:
        yield server


@pytest.fixture(scope="module")
def forward(weights):
    """Every position's logprobs from one pass, with no cache."""
    network = AutoModelForCausalLM.from_pretrained(weights)
    return lambda ids, temperature=1: (network(torch.tensor([ids])).logits[0].detach() / temperature).log_softmax(-1)


@pytest.mark.parametrize("temperature", [0, 0.5, 1])
def test_logprobs_match_an_independent_forward_pass(local, forward, temperature):
    choice = add_up(
        local.chat(max_tokens=12, temperature=temperature, seed=1, top_logprobs=3, stream=True, **KEEP_ALL).text
    )
    (prompt,), ids = choice["prompts"], choice["ids"]
    rows = forward(prompt + ids, temperature or 1)[len(prompt) - 1 : -1]
    assert len(ids) == 12 and (temperature > 0) == (ids != rows.argmax(-1).tolist())
    assert [entry["logprob"] for entry in choice["entries"]] == pytest.approx(rows[range(12), ids].tolist(), abs=1e-4)
    assert [[top["token_id"] for top in entry["top_logprobs"]] for entry in choice["entries"]] == rows.topk(
        3
    ).indices.tolist()


def test_an_episodes_sample_matches_an_independent_forward_pass(local, forward):
    local.http.put("/episodes/a", json={"sampling": {"temperature": 1, "max_tokens": 10, "seed": 1}})
    messages = []
    for question in "one", "two", "three":
        messages.append({"role": "user", "content": question})
        messages.append(
            local.post("/episodes/a/v1/chat/completions", messages=messages).json()["choices"][0]["message"]
        )
    (sample,) = local.post("/episodes/a/finish").json()["samples"]
    ids, trained = sample["input_ids"], [at for at, loss in enumerate(sample["loss_mask"]) if loss]
    rows = forward(ids)
    assert len(sample["turns"]) == 3
    assert [sample["logprobs"][at] for at in trained] == pytest.approx(
        [rows[at - 1, ids[at]].item() for at in trained], abs=1e-4
    )


def test_the_documented_episode_runs(local):
    run_example(local, "training.md", "An episode", names := {})
    assert len(names["sample"]["turns"]) == 2


def test_the_readmes_episode_runs(local):
    run_example(local, "../README.md", "To train an agent", names := {})
    assert 1 in names["sample"]["loss_mask"]


@pytest.mark.parametrize("length", [1, 256, 257, 600])
def test_a_prompt_is_scored(local, forward, length):
    prompt = [token % 300 for token in range(length)]
    (choice,) = local.post("/v1/completions", prompt=prompt, echo=True, logprobs=1, max_tokens=0).json()["choices"]
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert first is None and rest == pytest.approx(forward(prompt)[range(length - 1), prompt[1:]].tolist(), abs=1e-4)


def test_a_seeded_output_that_is_resumed_is_the_unbroken_one(local):
    body = {"max_tokens": 12, "seed": 1, "temperature": 1, "ignore_eos": True, "return_token_ids": True}
    ids = local.choice(**body)["token_ids"]
    assert local.choice(resume_token_ids=ids[:5], **body)["token_ids"] == ids[5:]


def test_sampling_settings_take_effect(local, tokens):
    def ids(**fields):
        return local.choice(**{"max_tokens": 8, "return_token_ids": True, "seed": 1, **fields})["token_ids"]

    (eos,), greedy = tokens("<|im_end|>"), ids(temperature=0)
    assert ids() == ids() != ids(seed=2)
    assert ids(top_k=1) == ids(top_p=1e-6) == ids(min_p=1) == greedy != ids()
    assert ids(temperature=0, stop_token_ids=[greedy[0]]) == greedy[:1]
    assert ids(logit_bias={eos: 100}) == [eos]
    assert ids(logit_bias={eos: 100}, min_tokens=3)[3:] == [eos]
    assert ids(logit_bias={eos: 100}, ignore_eos=True) == [eos] * 8
    biased = {"temperature": 0, "logit_bias": {5: 8}}
    assert ids(**biased) == [5] * 8
    assert ids(**biased, frequency_penalty=2).count(5) < 8
    assert ids(**biased, presence_penalty=-2) == [5] * 8


def test_a_grammar_is_refused_in_so_many_words(local):
    response = local.chat(tools=TOOLS, tool_choice="required", stream=True)
    assert response.status_code == 400 and "local engine cannot" in response.json()["error"]["message"]


@pytest.mark.parametrize(("param", "value"), [("lora_path", "a"), ("model", "any:a")])
def test_an_adapter_is_refused_by_name(local, param, value):
    error = local.chat(**{param: value}).json()["error"]
    assert error["param"] == param and "adapter 'a'" in error["message"]


@pytest.mark.parametrize("start", [3, 255, 256, 298])
def test_a_prompt_is_scored_from_a_start(local, forward, start):
    prompt, fields = list(range(300)), {"logprob_start_len": start, "token_ids_logprob": [9, 7], "max_tokens": 0}
    found = extras_of(local.post("/v1/completions", prompt=prompt, **fields))
    rows = forward(prompt)[start:-1]
    scores = [score for score, _, _ in found["input_token_logprobs"][1:]]
    assert scores == pytest.approx(rows[range(len(rows)), prompt[start + 1 :]].tolist(), abs=1e-4)
    chosen = [score for row in found["input_token_ids_logprobs"][1:] for score, _, _ in row]
    assert chosen == pytest.approx(rows[:, [9, 7]].flatten().tolist(), abs=1e-4)


def test_a_mask_is_what_top_k_leaves(local, forward):
    fields = {"top_k": 4, "temperature": 1, "return_sampling_mask": True, "sampling_logprobs_mode": "support"}
    found = extras_of(local.chat(max_tokens=5, return_token_ids=True, **fields))
    prompt = found["prompt_token_ids"]
    top = forward(prompt + found["ids"])[len(prompt) - 1 : -1].topk(4)
    assert found["output_token_sampling_mask"] == top.indices.tolist()
    assert torch.allclose(torch.tensor(found["output_token_sampling_logprobs"]), top.values.log_softmax(-1), atol=1e-4)
