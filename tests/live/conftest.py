"""Real engines. Each starts when a test first needs it, and stays, idle, until the end."""

import os
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from support import models
from support.models import CONTEXT
from support.processes import background, eventually, free_port, serving, status_of, wait_until_up
from tokenkeep_frontend.settings import DEFAULT_MODEL

INCREMENTAL = "--incremental-streaming-output"
GRANITE = "ibm-granite/granite-4.0-350m"

# From 1.0, a trainer needs an admin key, which aborts then need too, and the KV pool limits a request's length.
IS_1_0 = not os.environ.get("SGLANG_VERSION", "0").startswith("0")
ADMIN_KEY = "admin-secret"
LIMIT = CONTEXT - 512 if IS_1_0 else CONTEXT
"""Of the tiny models, for a prompt and its output."""


@pytest.fixture(scope="session", autouse=True)
def admin_key():
    """For every `tokenkeep` that a test starts."""
    with pytest.MonkeyPatch.context() as patch:
        if IS_1_0:
            patch.setenv("TOKENKEEP_BACKEND_ADMIN_KEY", ADMIN_KEY)
        yield


def without_admin_key():
    """An environment for a `tokenkeep` that is not to have it."""
    return {name: value for name, value in os.environ.items() if name != "TOKENKEEP_BACKEND_ADMIN_KEY"}


def tell(url, /, **body):
    """Post to an engine as its trainer does."""
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    response = httpx.post(url, json=body, headers=headers, trust_env=False, timeout=120).raise_for_status()
    return response.json() if response.content else None


@contextmanager
def sglang_process(model, *flags):
    if IS_1_0:
        flags += "--admin-api-key", ADMIN_KEY
    if IS_1_0 and isinstance(model, Path):
        flags += "--max-total-tokens", LIMIT
    url = f"http://127.0.0.1:{(port := free_port())}"
    with background([Path(__file__).parent / "sglang-cpu", model, port, *flags]) as process:
        wait_until_up(process, lambda: status_of(f"{url}/health") == 200, seconds=900)
        yield url, process


@contextmanager
def sglang(model, *flags):
    with sglang_process(model, *flags) as (url, _):
        yield url


@pytest.fixture(scope="session")
def client_program():
    """A program in one of the environments that `tests/live/run` makes."""
    return lambda environment, name: Path(os.environ["TOKENKEEP_LIVE_HOME"], environment, "bin", name)


@pytest.fixture(scope="session")
def routing(client_program):
    @contextmanager
    def start(*flags, engines=1):
        url = f"http://127.0.0.1:{(port := free_port())}"
        command = [client_program("router", "python"), "-m", "sglang_router.launch_router", *flags]
        command += ["--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        with background(command) as router:
            wait_until_up(router, lambda: status_of(f"{url}/readiness") == 200)
            eventually(lambda: httpx.get(f"{url}/workers", trust_env=False).json()["total"] == engines)
            yield url

    return start


@pytest.fixture(scope="session")
def smol_engine():
    with sglang(DEFAULT_MODEL, INCREMENTAL) as url:
        yield url


@pytest.fixture(scope="session")
def smol(smol_engine):
    with serving("--backend", smol_engine) as server:
        yield server


@pytest.fixture(scope="session")
def granite_engine():
    """A model that really calls tools."""
    with sglang(GRANITE, INCREMENTAL) as url:
        yield url


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Random weights, with tokens for reasoning and calls."""
    return models.add_weights(models.byte_level(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def plain_engine(tiny_folder):
    with sglang(tiny_folder, INCREMENTAL) as url:
        yield url


@pytest.fixture(scope="module")
def own_engine(tiny_folder):
    """Its URL and process, for a module that changes its weights or kills it."""
    with sglang_process(tiny_folder, INCREMENTAL, "--weight-version", "old") as started:
        yield started


@pytest.fixture(scope="session")
def parsing_engine(tiny_folder):
    """Cumulative, and with a reasoning parser of its own."""
    with sglang(tiny_folder, "--reasoning-parser", "qwen3") as url:
        yield url


@pytest.fixture(scope="session", params=["plain_engine", "parsing_engine"])
def tiny(request):
    with serving("--backend", request.getfixturevalue(request.param)) as server:
        yield server
