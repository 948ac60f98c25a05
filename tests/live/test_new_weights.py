"""A trainer's pause and update, on two workers, with two real engines behind the real router."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Semaphore

import httpx
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from live.conftest import ADMIN_KEY, INCREMENTAL, sglang, tell
from support.processes import KEEP_ALL, add_up, serving

STREAMS, TOKENS = 32, 800  # so long that none ends before the trainer's call


@pytest.fixture(scope="module")
def folders(tiny_folder, tmp_path_factory):
    """By version."""
    trained = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("weights") / "trained")
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(trained)).save_pretrained(trained)
    return {"old": tiny_folder, "new": trained}


@pytest.fixture(scope="module")
def engines(tiny_folder):
    """Each has room for all streams at once. With a `Path`, the fixture would choose a smaller cache."""
    arguments = str(tiny_folder), INCREMENTAL, "--max-total-tokens", 2**15
    with sglang(*arguments) as one, sglang(*arguments) as other:
        yield one, other


@pytest.fixture(scope="module")
def started(engines, routing, tmp_path_factory):
    flags = "--workers", 2, "--episodes", tmp_path_factory.mktemp("episodes") / "store"
    with (
        routing("--policy", "round_robin", "--worker-urls", *engines, engines=2) as router,
        serving("--backend", router, *flags) as server,
    ):
        yield server


@pytest.fixture
def server(started, folders):
    update(started, folders["old"], "old").raise_for_status()
    return started


@pytest.fixture
def read_streams(server):
    """Every stream has its first token. The function reads them to their ends."""
    begun = Semaphore(0)

    def read(number):
        body = {"messages": [{"role": "user", "content": f"Hello {number}"}], "stream": True, "temperature": 1}
        body |= {"max_tokens": TOKENS, "ignore_eos": True, **KEEP_ALL}
        with ExitStack() as stack:
            try:
                response = stack.enter_context(server.http.stream("POST", "/v1/chat/completions", json=body))
                parts = response.raise_for_status().iter_text()
                first = next(parts)
            finally:
                begun.release()
            return add_up(first + "".join(parts))

    with ThreadPoolExecutor(STREAMS) as pool:
        replies = pool.map(read, range(STREAMS))
        for _ in range(STREAMS):
            begun.acquire()
        yield lambda: list(replies)
        server.post("/continue_generation")  # or a test that fails in a pause would hang


def update(server, path, version):
    return server.post("/update_weights_from_disk", model_path=str(path), weight_version=version)


def ask(engine, method, route):
    return httpx.request(method, engine + route, headers={"authorization": f"Bearer {ADMIN_KEY}"}, trust_env=False)


def jobs_on(engine):
    (load,) = ask(engine, "GET", "/v1/loads").json()["loads"]
    return load["num_running_reqs"] + load["num_waiting_reqs"]


def versions_on(engines):
    return [ask(engine, "GET", "/model_info").json()["weight_version"] for engine in engines]


def assert_sampled_by(replies, folders):
    """Each reply is whole, and has these versions in turn. Each logprob is that of a pass with its version's weights."""
    networks = {version: AutoModelForCausalLM.from_pretrained(folder) for version, folder in folders.items()}
    for reply in replies:
        (prompt,), ids, wanted = reply["prompts"], reply["ids"], []
        spans = reply["last"]["tokenkeep"]["weight_versions"]
        assert (len(ids), reply["last"]["finish_reason"]) == (TOKENS, "length")
        assert [span["version"] for span in spans] == list(folders)
        for span in spans:
            logits = networks[span["version"]](torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            wanted += logits.log_softmax(-1)[range(TOKENS), ids].tolist()[slice(*span["tokens"])]
        assert [entry["logprob"] for entry in reply["entries"]] == pytest.approx(wanted, abs=1e-3)


def test_streams_go_on_through_an_update(server, engines, folders, read_streams):
    assert all(jobs_on(engine) for engine in engines)
    assert update(server, folders["new"], "new").json()["success"]
    assert versions_on(engines) == ["new", "new"]
    assert_sampled_by(read_streams(), folders)


def test_in_a_pause_the_engines_are_idle_and_a_trainer_may_update_them_itself(server, engines, folders, read_streams):
    server.post("/pause_generation").raise_for_status()
    assert server.http.get("/health").json()["paused"]
    for engine in engines:
        assert ask(engine, "POST", "/flush_cache").status_code == 200  # it refuses unless it is idle
        tell(f"{engine}/update_weights_from_disk", model_path=str(folders["new"]))
    assert [jobs_on(engine) for engine in engines] == [0, 0]
    server.post("/continue_generation", weight_version="new").raise_for_status()
    assert_sampled_by(read_streams(), folders)


def test_a_path_that_no_engine_can_load_leaves_the_old_weights_serving(
    server, engines, folders, read_streams, tmp_path
):
    response = update(server, tmp_path, "new")
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "weights_not_loaded")
    assert "Cannot find any model weights" in error["message"]
    assert versions_on(engines) == ["old", "old"] and not server.http.get("/health").json()["paused"]
    assert_sampled_by(read_streams(), {"old": folders["old"]})
