"""LoRA adapters on the real SGLang, alone and behind the real router."""

import json
from uuid import uuid4

import pytest
import torch
from safetensors.torch import save_file

from live.conftest import INCREMENTAL, sglang, tell
from support.engine import Engine, Script
from support.processes import HELLO, KEEP_ALL, add_up, scores, serving

MODULES = ["q_proj", "k_proj", "v_proj", "o_proj"]
RANK, LENGTH = 8, 12
NAMED = "--served-model-name", "tiny:1"
GREEDY = {"temperature": 0, "max_tokens": LENGTH, "ignore_eos": True, **KEEP_ALL}


@pytest.fixture(scope="module")
def new_adapter(tiny_folder, tmp_path_factory):
    """Writes a random adapter for the tiny model, as PEFT would."""
    config = json.loads((tiny_folder / "config.json").read_text())

    def write(seed):
        torch.manual_seed(seed)
        folder, size, weights = tmp_path_factory.mktemp("adapter"), config["hidden_size"], {}
        for layer in range(config["num_hidden_layers"]):
            for module in MODULES:
                for matrix, shape in ("A", (RANK, size)), ("B", (size, RANK)):
                    key = f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{matrix}.weight"
                    weights[key] = torch.randn(shape) / 5
        save_file(weights, folder / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": MODULES}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        return folder

    return write


@pytest.fixture(scope="module")
def lora_engine(tiny_folder, new_adapter):
    """Without `--enable-lora`, which `--lora-paths` implies."""
    flags = "--lora-backend", "torch_native", "--lora-paths", f"a={new_adapter(1)}"
    with sglang(tiny_folder, INCREMENTAL, *flags) as url:
        yield url


@pytest.fixture(scope="module")
def direct(lora_engine):
    with serving("--backend", lora_engine, *NAMED) as server:
        yield server


@pytest.fixture(scope="module")
def routed(routing, lora_engine):
    with routing("--worker-urls", lora_engine) as url, serving("--backend", url, *NAMED) as server:
        yield server


@pytest.fixture(params=["direct", "routed"])
def front(request):
    return request.getfixturevalue(request.param)


def generated(engine_url, prompt, adapter):
    """The IDs and logprobs that `/generate` itself gives."""
    sampling = {"temperature": 0, "max_new_tokens": LENGTH, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "lora_path": adapter}
    entries = tell(f"{engine_url}/generate", **body)["meta_info"]["output_token_logprobs"]
    return [(token, pytest.approx(logprob, abs=1e-3)) for logprob, token, _ in entries]


def sampled(server, **fields):
    response = server.chat(**GREEDY, **fields).raise_for_status()
    if fields.get("stream"):
        return scores(add_up(response.text)["entries"])
    return scores(response.json()["choices"][0]["logprobs"]["content"])


@pytest.fixture(scope="module")
def prompt(direct):
    return direct.post("/tokenize", messages=HELLO).json()["tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{"lora_path": "a"}, {"model": "tiny:1:a"}, {"model": "any:a"}, {"model": "a"}])
def test_an_adapter_gives_what_generate_gives_and_not_what_the_model_does(front, lora_engine, prompt, fields, stream):
    assert sampled(front, stream=stream, **fields) == generated(lora_engine, prompt, "a")
    assert sampled(front, stream=stream, **fields) != generated(lora_engine, prompt, None)


def test_only_its_own_name_gives_the_base_model(front, lora_engine, prompt):
    assert sampled(front, model="tiny:1") == generated(lora_engine, prompt, None)
    assert front.chat(model="any").json()["error"]["code"] == "model_not_found"


def test_under_a_stop_string(front, lora_engine, prompt):
    entries = front.choice(lora_path="a", **GREEDY)["logprobs"]["content"]
    stop = next(entry["token"] for entry in entries[3:-1] if entry["token"].strip().isalnum())
    kept = sampled(front, lora_path="a", stop=stop, stop_scope="all")
    assert 0 < len(kept) < LENGTH and kept == generated(lora_engine, prompt, "a")[: len(kept)]
    assert kept != generated(lora_engine, prompt, None)[: len(kept)]


def test_each_prompt_of_a_list_has_its_adapter(front, lora_engine, prompt):
    body = GREEDY | {"logprobs": 0, "prompt": [prompt, prompt], "lora_path": [None, "a"]}
    choices = front.post("/v1/completions", **body).json()["choices"]
    got = [list(zip(each["token_ids"], each["logprobs"]["token_logprobs"], strict=True)) for each in choices]
    assert got == [generated(lora_engine, prompt, None), generated(lora_engine, prompt, "a")]


@pytest.mark.parametrize("field", ["model", "lora_path"])
def test_an_adapter_is_used_and_listed_as_soon_as_it_is_loaded(front, lora_engine, new_adapter, prompt, field):
    name = uuid4().hex
    tell(f"{lora_engine}/load_lora_adapter", lora_name=name, lora_path=str(new_adapter(2)))
    got = sampled(front, **{field: name})
    assert got == generated(lora_engine, prompt, name)
    assert got not in (generated(lora_engine, prompt, "a"), generated(lora_engine, prompt, None))
    assert front.openai.models.retrieve(name).parent == "tiny:1"

    # The engine lists it no more, but loads it again for a request, as it does one that it has evicted.
    tell(f"{lora_engine}/unload_lora_adapter", lora_name=name)
    assert [each.id for each in front.openai.models.list()] == ["tiny:1", "a"]
    assert sampled(front, **{field: name}) == generated(lora_engine, prompt, name)
    tell(f"{lora_engine}/unload_lora_adapter", lora_name=name)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_adapter_is_named_and_opens_no_circuit(front, stream):
    for _ in range(12):
        response = front.chat(lora_path="zz", stream=stream)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "lora_path")
        assert "'zz'" in response.json()["error"]["message"]
    assert front.chat(max_tokens=1).status_code == 200


@pytest.fixture(scope="module")
def routed_pair(routing, folder):
    with Engine(folder) as one, Engine(folder) as other:
        for engine in one, other:
            engine.settings["enable_lora"] = True
        flags = "--policy", "round_robin", "--worker-urls", one.url, other.url
        with routing(*flags, engines=2) as url, serving("--backend", url) as server:
            yield server, one, other


@pytest.fixture
def pair(routed_pair):
    """The router over two scripted engines, which are known to have the adapter `both`."""
    server, *engines = routed_pair
    for engine in engines:
        engine.adapters = ["both"]
        engine.play(Script([1], "length"))
    server.http.get("/v1/models")
    return routed_pair


def test_the_router_carries_an_adapter_that_all_engines_have(pair):
    server, one, other = pair
    for _ in range(4):  # round the router, one key would always take the same engine
        server.choice(lora_path="both", routing_key="key")
    assert [[request["lora_path"] for request in engine.requests] for engine in (one, other)] == [["both"] * 2] * 2


def test_engines_may_differ_in_adapters(pair):
    server, one, other = pair
    one.adapters.append("own")
    assert [server.chat(model="own").json()["model"] for _ in range(4)] == ["scripted:own"] * 4
    assert (len(one.requests), other.requests) == (4, [])
    assert [each.id for each in server.openai.models.list()] == ["scripted", "both", "own"]


def test_an_engine_that_lost_an_adapter_is_passed_and_its_circuit_stays_closed(pair):
    server, one, other = pair
    other.adapters = []
    assert [server.chat(lora_path="both").status_code for _ in range(24)] == [200] * 24
    for engine in one, other:
        engine.play(Script([1], "length"))
    for _ in range(4):
        server.choice()
    assert [len(engine.requests) for engine in (one, other)] == [2, 2]
