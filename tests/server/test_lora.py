"""LoRA adapters, through the real command."""

import json
from uuid import uuid4

import pytest

from support.engine import Engine, Script, breaking
from support.episodes import HELLO, ROUTES, Rollout
from support.fields import BODIES
from support.models import CONTEXT
from support.processes import KEEP_ALL, add_up, eventually, run, serving

BASE = "s3://bucket/model"


@pytest.fixture(scope="module")
def lora_engine(folder):
    with Engine(folder) as engine:
        engine.name, engine.settings["enable_lora"] = BASE, True
        yield engine


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def front(lora_engine, shelf, tmp_path_factory):
    flags = "--resume-timeout", 600, "--record", shelf, "--episodes", tmp_path_factory.mktemp("store") / "episodes.db"
    with serving("--backend", lora_engine.url, *flags) as server:
        yield server


@pytest.fixture(autouse=True)
def ids(lora_engine, tokens):
    ids = tokens(" one two three four<|im_end|>")
    lora_engine.adapters, lora_engine.evicted = ["a", "b", "step:7"], []
    lora_engine.play(Script(ids))
    return ids


def adapters_sent(engine):
    return [request.get("lora_path") for request in engine.requests]


@pytest.mark.parametrize("dialect", BODIES)
@pytest.mark.parametrize("fields", [{"lora_path": "a"}, {"model": "any:a"}, {"model": "a"}])
def test_every_route_takes_an_adapter_and_its_reply_names_it(front, lora_engine, dialect, fields):
    assert front.post(dialect, **BODIES[dialect], **fields).json()["model"] == f"{BASE}:a"
    assert adapters_sent(lora_engine) == ["a"]


@pytest.mark.parametrize(
    ("fields", "adapter"),
    [
        ({"model": BASE}, None),
        ({"model": f"{BASE}: "}, None),
        ({"model": "any", "lora_path": "a"}, "a"),
        ({"lora_path": ""}, None),
        ({"lora_path": [None]}, None),
        ({"lora_path": ["a"]}, "a"),
        ({"model": f"{BASE}:a"}, "a"),
        ({"model": f"{BASE}:step:7"}, "step:7"),
        ({"model": "step:7"}, "step:7"),
        ({"model": BASE, "lora_path": "b"}, "b"),
        ({"model": "any: a", "lora_path": "b"}, "a"),
        ({"model": "a", "lora_path": "b"}, "b"),
    ],
)
def test_which_adapter_a_request_means(front, lora_engine, fields, adapter):
    front.choice(**fields)
    assert adapters_sent(lora_engine) == [adapter]


def test_a_list_has_an_adapter_for_each_prompt(front, lora_engine):
    reply = front.post("/v1/completions", prompt=[[1], [2], [3]], n=2, lora_path=["a", None, "b"]).json()
    sent = sorted((request["input_ids"], request.get("lora_path")) for request in lora_engine.requests)
    assert sent == [([1], "a")] * 2 + [([2], None)] * 2 + [([3], "b")] * 2 and reply["model"] == BASE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("param", "value"), [("lora_path", "zz"), ("model", "any:zz")])
def test_an_unknown_adapter_is_named_with_its_field(front, lora_engine, param, value, stream):
    response = front.chat(stream=stream, **{param: value})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "adapter_not_found", param)
    assert "'zz'" in error["message"] and adapters_sent(lora_engine) == ["zz"]


def test_an_adapter_is_listed_as_soon_as_it_is_loaded(front, lora_engine):
    assert front.http.get("/v1/models/org/new").status_code == 404
    lora_engine.adapters = ["org/new"]
    base, card = front.http.get("/v1/models").json()["data"]
    assert (base["id"], card["id"], card["parent"], card["max_model_len"]) == (BASE, "org/new", BASE, CONTEXT)
    assert [front.http.get(f"/v1/models/{name}").json() for name in ("org/new", f"{BASE}:org/new")] == [card] * 2


def test_a_bare_name_means_the_adapter_from_the_moment_that_it_is_loaded(front, lora_engine):
    name = uuid4().hex
    assert front.chat(model=name).status_code == 404
    lora_engine.adapters.append(name)
    front.choice(model=name)
    assert adapters_sent(lora_engine) == [name]


@pytest.mark.parametrize("dialect", BODIES)
@pytest.mark.parametrize("name", ["any", "A", "any: "])
def test_a_model_that_nothing_serves_is_a_404_that_lists_the_names(front, lora_engine, dialect, name):
    response = front.post(dialect, **BODIES[dialect], model=name)
    assert (response.status_code, lora_engine.requests) == (404, [])
    assert all(repr(each) in response.json()["error"]["message"] for each in (name, BASE, "a", "b", "step:7"))


def test_any_name_is_the_base_models_until_there_is_an_adapter_and_its_own_names_stay_so(folder, ids):
    with Engine(folder) as engine:
        engine.settings["enable_lora"] = True
        engine.play(Script(ids))
        with serving("--backend", engine.url) as server:
            assert server.chat(model="any").status_code == 200
            engine.name, engine.adapters = "/checkpoints/2", ["a"]  # as after a weight update
            eventually(lambda: server.http.get("/health") and server.chat().json()["model"] == engine.name)
            assert [server.chat(model=name).status_code for name in ("scripted", "any")] == [200, 404]
    assert set(adapters_sent(engine)) == {None}


def test_a_name_that_was_listed_never_comes_to_mean_the_base_model(front, lora_engine):
    front.http.get("/v1/models")
    lora_engine.adapters, lora_engine.evicted = [], ["a"]
    front.http.get("/v1/models")
    assert [front.chat(model=name).status_code for name in "ab"] == [200, 400]
    assert adapters_sent(lora_engine) == ["a", "b"]


def listings_for(server, engine, **fields):
    """The fewest of several tries, since the server also asks by itself now and then."""
    counts = []
    for _ in range(3):
        before = engine.listings
        server.choice(**fields)
        counts.append(engine.listings - before)
    return min(counts)


@pytest.mark.parametrize(
    "fields", [{}, {"model": BASE}, {"model": f"{BASE}:a"}, {"model": "a"}, {"model": "any", "lora_path": "a"}]
)
def test_the_engine_is_not_asked_about_a_name_that_is_clear(front, lora_engine, fields):
    assert listings_for(front, lora_engine, **fields) == 0


def test_an_engine_without_lora_is_not_asked_about_any_name(server, engine, ids):
    engine.play(Script(ids))
    assert listings_for(server, engine, model="any") == 0


def test_the_adapter_holds_over_breaks(front, lora_engine, ids):
    lora_engine.play(breaking(Script(ids), {1: "abort", 3: "cut"}))
    assert add_up(front.chat(model="a", stream=True, **KEEP_ALL).text)["ids"] == ids
    assert adapters_sent(lora_engine) == ["a"] * 3


@pytest.mark.parametrize("fields", [{"lora_path": "a"}, {"model": "a"}])
def test_a_recording_is_version_2_and_replays(front, shelf, fields):
    response = front.chat(**fields, **KEEP_ALL)
    (path,) = shelf.glob(f"*-{response.headers['x-request-id']}.jsonl")
    assert json.loads(path.read_text().splitlines()[0])["tokenkeep_recording"] == 2
    assert json.loads(run("replay", path).stdout) == response.json()


@pytest.fixture
def rollout(front, lora_engine, tokens):
    return Rollout(front.http, lora_engine, tokens)


@pytest.mark.parametrize("dialect", ROUTES)
@pytest.mark.parametrize("fields", [{}, {"lora_path": "b"}, {"model": "any:b"}, {"model": "b"}])
@pytest.mark.parametrize("adapter", ["a", ""])
def test_a_trainers_adapter_wins_over_the_harnesss(rollout, lora_engine, dialect, fields, adapter):
    rollout.put(sampling={"lora_path": adapter}).raise_for_status()
    rollout.send(HELLO, dialect, **fields).raise_for_status()
    assert adapters_sent(lora_engine) == [adapter or None]


def test_a_harness_chooses_if_its_trainer_does_not(rollout, lora_engine):
    rollout.send(HELLO, model="b").raise_for_status()
    assert adapters_sent(lora_engine) == ["b"]


@pytest.mark.parametrize(("sampling", "status"), [({}, 404), ({"lora_path": "a"}, 200)])
def test_a_harnesss_own_name_for_the_model_needs_a_trainer_that_chooses(rollout, sampling, status):
    rollout.put(sampling=sampling).raise_for_status()
    assert rollout.send(HELLO, model="gpt-5").status_code == status


@pytest.mark.parametrize("value", [1, ["a"]])
def test_a_trainers_lora_path_is_one_name(rollout, value):
    assert rollout.put(sampling={"lora_path": value}).json()["error"]["param"] == "sampling.lora_path"


def test_a_trainers_unknown_adapter_is_not_blamed_on_the_harness(rollout):
    rollout.put(sampling={"lora_path": "zz"}).raise_for_status()
    assert rollout.send(HELLO).json()["error"]["param"] == "sampling.lora_path"


def test_collect_tries_its_adapter_first_and_keeps_a_dataset_to_it(lora_engine, tmp_path):
    (tmp_path / "questions.jsonl").write_text('{"prompt": "Hello"}\n')
    command = "collect", tmp_path / "questions.jsonl", "--out", tmp_path / "out", "--backend", lora_engine.url
    unknown, right, changed = (run(*command, "--lora-path", name) for name in ("zz", "a", "b"))
    assert unknown.returncode == 2 and "'zz'" in unknown.stderr
    assert right.returncode == 0 and adapters_sent(lora_engine) == ["zz", "a", "a", "b"]
    assert changed.returncode == 2 and "lora_path" in changed.stderr
