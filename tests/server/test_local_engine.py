import asyncio
import shutil
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support import models
from support.extras import extras_of
from support.models import TOOLS
from support.processes import HELLO, KEEP_ALL, add_up, serving
from tokenkeep_frontend.engines.base import Fetch, Job, Prompt, Routing, Sampling, Weights
from tokenkeep_frontend.engines.local import LocalEngine
from tokenkeep_frontend.engines.local.network import BATCHED
from tokenkeep_frontend.engines.local.sampler import Sampler
from tokenkeep_frontend.engines.local.scheduler import RUNNING_AT_ONCE
from tokenkeep_frontend.errors import ApiError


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


def test_a_stop_string_ends_an_output_that_has_the_first_weight_version(local):
    choice = local.choice(logit_bias={26: 100}, stop=";;;", ignore_eos=True, **KEEP_ALL)
    assert choice["finish_reason"] == "stop"
    assert [each["version"] for each in choice["tokenkeep"]["weight_versions"]] == ["default"]
    assert "Loading weights" not in local.log()


def test_a_stream_goes_on_through_an_update(local, weights, forward, tmp_path):
    torch.manual_seed(1)
    trained = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(weights))
    trained.save_pretrained(tmp_path)
    body = {"messages": HELLO, "stream": True, "temperature": 1, "ignore_eos": True, "rid": "mine", **KEEP_ALL}
    with ExitStack() as stack:
        parts = stack.enter_context(local.http.stream("POST", "/v1/chat/completions", json=body)).iter_text()
        first = next(parts)
        refused = local.post("/update_weights_from_disk", model_path=str(tmp_path / "none"), weight_version="none")
        stack.callback(local.post, "/update_weights_from_disk", model_path=str(weights), weight_version="default")
        local.post("/update_weights_from_disk", model_path=str(tmp_path), weight_version="new").raise_for_status()
        local.choice(max_tokens=20, ignore_eos=True)  # the stream shares these passes
        local.post("/abort_request", rid="mine")
        reply = add_up(first + "".join(parts))
    assert refused.status_code == 400 and "is not a folder" in refused.json()["error"]["message"]
    old, new = reply["last"]["tokenkeep"]["weight_versions"]
    assert (old["version"], new["version"], reply["last"]["finish_reason"]) == ("default", "new", "abort")
    (prompt,), ids, seam = reply["prompts"], reply["ids"], new["tokens"][0]
    before = forward(prompt + ids)[len(prompt) - 1 : -1]
    after = trained(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    wanted = torch.cat([before[:seam], after[seam:]])[range(len(ids)), ids].tolist()
    assert [entry["logprob"] for entry in reply["entries"]] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    "fields", [{}, {"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.25}, {"top_k": 3, "top_p": 0.95, "min_p": 0.1}], ids=str
)
def test_tokens_are_drawn_as_often_as_the_mask_says(fields):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()
    sampler = Sampler(Sampling(seed=1, **fields), frozenset())
    drawn = [sampler.sample(logits, position)[0] for position in range(1000)]
    mask, logprobs = sampler.mask(logits)
    assert mask == [1, 3, 0, 2][: len(mask)] and set(drawn) == set(mask)
    assert [drawn.count(token) / 1000 for token in mask] == pytest.approx(torch.tensor(logprobs).exp(), abs=0.05)


def test_top_p_may_keep_most_of_the_vocabulary():
    mask, _ = Sampler(Sampling(top_p=0.75), frozenset()).mask(torch.zeros(2002).log_softmax(-1))
    assert len(mask) == 1502


# The rest drive the engine itself, to decide what happens between two of its passes.

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "shared_intermediate_size": 32}
TOGETHER = {
    **dict.fromkeys(BATCHED, {}),
    **dict.fromkeys(["gemma2", "gemma3_text", "olmo3"], WINDOW),
    "gpt_oss": WINDOW | EXPERTS,
    "granitemoehybrid": EXPERTS | MAMBA | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "mistral": {"sliding_window": 8},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
ALONE = {
    "bloom": {},
    "granitemoehybrid": EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    "mamba": {},
    "openai-gpt": {},  # it has no cache
}


def save(folder, model_type="llama", seed=0, **fields):
    torch.manual_seed(seed)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL | fields)).eval()
    network.save_pretrained(folder)
    return network


def engine_of(folder):
    """Its `passes` has the shape of each pass's input."""
    settings, vocabulary = SimpleNamespace(trust_remote_code=False), SimpleNamespace(eos=frozenset())
    threads = torch.get_num_threads()
    engine = LocalEngine(SimpleNamespace(source=str(folder), settings=settings, vocabulary=vocabulary))
    torch.set_num_threads(threads)
    engine.passes = []
    before_each_pass(engine, lambda ids: engine.passes.append(tuple(ids.shape)))
    return engine


def before_each_pass(engine, action):
    engine._scheduler.network.module.register_forward_pre_hook(lambda _, inputs: action(inputs[0]))


class Rollout:
    """A job and its sink, which is full after `room` steps until it is `drained`."""

    def __init__(self, prompt, tokens=6, room=None, salt=None, **fetch):
        sampling, routing = Sampling(max_tokens=tokens, seed=len(prompt)), Routing(cache_salt=salt)
        self.job = Job(prompt=Prompt(prompt), sampling=sampling, fetch=Fetch(logprobs=True, **fetch), routing=routing)
        self.steps, self.finished, self.room = [], False, room
        self.full, self.drained = asyncio.Event(), asyncio.Event()

    def start(self, engine):
        return asyncio.create_task(engine.generate(self.job, self))

    def push(self, step):
        assert not self.finished
        self.steps.append(step)
        self.finished = step.finish is not None
        return not self.finished and len(self.steps) != self.room

    async def drain(self):
        if len(self.steps) == self.room:
            self.full.set()
            await self.drained.wait()

    def assert_sampled_by(self, network):
        prompt, ids = self.job.prompt.ids, [token for step in self.steps for token in step.ids]
        rows = network(torch.tensor([prompt + ids])).logits[0].detach().log_softmax(-1)
        wanted = rows[range(len(rows) - 1), (prompt + ids)[1:]].tolist()
        assert len(ids) == self.job.sampling.max_tokens
        assert [step.logprobs[0] for step in self.steps] == pytest.approx(wanted[len(prompt) - 1 :], abs=1e-4)
        if self.job.fetch.prompt_scores:
            scores = wanted[self.job.fetch.scores_start : len(prompt) - 1]
            assert self.steps[0].meta["prompt_logprobs"] == pytest.approx(scores, abs=1e-4)


def run_all(engine, *rollouts):
    async def run():
        return await asyncio.gather(*(each.start(engine) for each in rollouts), return_exceptions=True)

    return asyncio.run(run())


def counting(length, start=1):
    return [(start + at) % 60 for at in range(length)]


@pytest.fixture
def small(tmp_path):
    network = save(tmp_path / "first")
    return engine_of(tmp_path / "first"), network


@pytest.mark.parametrize(
    ("model_type", "fields", "batches"),
    [pytest.param(name, TOGETHER[name], True, id=name) for name in sorted(TOGETHER)]
    + [pytest.param(name, ALONE[name], False, id=f"{name} alone") for name in ALONE],
)
def test_jobs_of_any_length_match_a_pass_of_their_own(tmp_path, model_type, fields, batches):
    network, engine = save(tmp_path, model_type, **fields), engine_of(tmp_path)
    rollouts = [Rollout([7], 12), Rollout(counting(5), 2), Rollout(counting(5)), Rollout(counting(20, 9))]
    rollouts += [Rollout(counting(260), 3), Rollout(counting(12), prompt_scores=True, scores_start=3)]
    assert run_all(engine, *rollouts) == [None] * 6
    for each in rollouts:
        each.assert_sampled_by(network)
    assert (max(rows for rows, _ in engine.passes) > 1) == batches


def test_a_group_reads_its_prompt_once_and_shares_its_passes(small):
    engine, _ = small
    run_all(engine, *(Rollout(counting(30), 5) for _ in range(8)))
    assert engine.passes == [(1, 30), *[(8, 1)] * 4, (7, 1)]


def test_a_salt_keeps_prompts_apart(small):
    engine, _ = small
    run_all(engine, Rollout(counting(30), 2, salt="a"), Rollout(counting(30), 2, salt="b"))
    assert engine.passes == [(1, 30), (1, 30), (2, 1)]


def test_short_jobs_are_not_padded_to_a_long_one(small):
    engine, network = small
    rollouts = Rollout(counting(1100), 3), Rollout([5], 12), Rollout([6], 12)
    run_all(engine, *rollouts)
    assert max(rows for rows, _ in engine.passes) == 2
    rollouts[0].assert_sampled_by(network)


def test_slow_readers_give_up_their_places_and_go_on_later(small):
    engine, network = small
    slow, quick = [Rollout([n + 1] * 9, room=2) for n in range(RUNNING_AT_ONCE + 2)], Rollout(counting(4))

    async def run():
        tasks = [each.start(engine) for each in slow]
        for each in slow:
            await each.full.wait()
        await quick.start(engine)
        assert [len(each.steps) for each in slow] == [2] * len(slow)
        for each in slow:
            each.drained.set()
        await asyncio.gather(*tasks)

    asyncio.run(run())
    for each in *slow, quick:
        each.assert_sampled_by(network)
    assert max(rows for rows, _ in engine.passes) == RUNNING_AT_ONCE
    assert engine.passes.count((1, 11)) >= 3  # those that lost their caches read everything again


def test_a_job_that_fails_fails_alone(tmp_path):
    network, engine = save(tmp_path, "gpt2", n_positions=16), engine_of(tmp_path)
    good, too_long, unknown_token, bad_sink = Rollout([1], 12), Rollout(counting(14)), Rollout([99]), Rollout([2])
    bad_sink.push = lambda step: 1 / 0
    errors = run_all(engine, good, too_long, unknown_token, bad_sink)
    assert [type(error) for error in errors] == [type(None), ApiError, ApiError, ZeroDivisionError]
    assert len(too_long.steps) == 3 and "IndexError" in errors[1].message
    good.assert_sampled_by(network)


def test_an_abort_ends_a_job_at_once_wherever_it_is(small):
    engine, network = small
    stalled, reading = Rollout([1], room=1), Rollout(counting(600))
    others, queued = [Rollout([2]) for _ in range(RUNNING_AT_ONCE - 1)], Rollout([3])
    entered, released = threading.Event(), threading.Event()

    def hold(_):
        entered.set()
        released.wait(60)

    async def run():
        tasks = {stalled: stalled.start(engine)}
        await stalled.full.wait()
        before_each_pass(engine, hold)
        tasks |= {each: each.start(engine) for each in (reading, *others, queued)}
        await asyncio.to_thread(entered.wait)
        for each in reading, stalled, queued:
            assert await engine.abort(each.job)
        await asyncio.gather(tasks[stalled], tasks[queued])
        assert reading.finished and not tasks[reading].done()  # its pass is still running
        released.set()
        await asyncio.gather(*tasks.values())
        assert not await engine.abort(reading.job)

    asyncio.run(run())
    finishes = [[step.finish for step in each.steps] for each in (stalled, reading, queued)]
    assert finishes == [[None, "abort"], ["abort"], ["abort"]]
    assert engine.passes.count((1, 256)) == 1
    others[0].assert_sampled_by(network)


def test_a_job_that_is_cancelled_stops(small):
    engine, network = small
    cancelled, other = Rollout([1], 1000), Rollout([2], 8, room=2)

    async def run():
        doomed, task = cancelled.start(engine), other.start(engine)
        await other.full.wait()
        doomed.cancel()
        await asyncio.wait([doomed])
        engine.passes.clear()
        other.drained.set()
        await task

    asyncio.run(run())
    assert engine.passes == [(1, 1)] * 6
    other.assert_sampled_by(network)


def assert_serves(engine, network, version):
    run_all(engine, rollout := Rollout(counting(5)))
    rollout.assert_sampled_by(network)
    assert rollout.steps[0].weight_versions == [(0, version)]
    assert asyncio.run(engine.weight_versions()) == {version}


def test_new_weights_serve_even_after_their_file_is_overwritten(small, tmp_path, capfd):
    engine, _ = small
    trained = save(tmp_path / "new", seed=1)
    capfd.readouterr()
    (load,) = asyncio.run(engine.load_weights(Weights(str(tmp_path / "new"), "1")))
    assert load.outcome == "loaded" and capfd.readouterr().err == ""
    file = tmp_path / "new" / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert_serves(engine, trained, "1")


def with_norm(folder, tensor):
    tensors = load_file(folder / "model.safetensors") | {"model.norm.weight": tensor}
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: truncate(folder / "model.safetensors"), "incomplete"),
        (lambda folder: save(folder, "mistral"), "MistralForCausalLM, not a LlamaForCausalLM"),
        (lambda folder: save(folder, vocab_size=65), "embed_tokens.weight has the shape [65, 32], not [64, 32]"),
        (lambda folder: save(folder, num_hidden_layers=1), "lacks model.layers.1"),
        (lambda folder: save(folder, num_hidden_layers=3), "has model.layers.2"),
        (lambda folder: with_norm(folder, None), "lacks 1 of the model's tensors, such as model.norm.weight"),
        (lambda folder: with_norm(folder, torch.ones(3)), "model.norm.weight has the shape [3], not [32]"),
        (lambda folder: with_norm(folder, torch.full([32], torch.nan)), "not numbers"),
    ],
)
def test_weights_that_cannot_be_loaded_whole_leave_the_old_ones_serving(small, tmp_path, spoil, cause):
    engine, network = small
    save(tmp_path / "new", seed=1)
    spoil(tmp_path / "new")
    (load,) = asyncio.run(engine.load_weights(Weights(str(tmp_path / "new"), "1")))
    assert load.outcome == "refused" and cause in load.problem
    assert_serves(engine, network, "default")
