"""Real engines. Each starts when a test first needs it, and stays, idle, until the end."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import models
from support.processes import background, free_port, serving, status_of, wait_until_up
from tokenkeep_frontend.settings import DEFAULT_MODEL

INCREMENTAL = "--incremental-streaming-output"


@contextmanager
def sglang(model, *flags):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with background([Path(__file__).parent / "sglang-cpu", model, port, *flags]) as process:
        wait_until_up(process, lambda: status_of(f"{url}/health") == 200, seconds=900)
        yield url


@pytest.fixture(scope="session")
def client_program():
    """A program in one of the environments that `tests/live/run` makes."""
    return lambda environment, name: Path(os.environ["TOKENKEEP_LIVE_HOME"], environment, "bin", name)


@pytest.fixture(scope="session")
def smol_engine():
    with sglang(DEFAULT_MODEL, INCREMENTAL) as url:
        yield url


@pytest.fixture(scope="session")
def smol(smol_engine):
    with serving("--backend", smol_engine) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Random weights, with tokens for reasoning and calls."""
    return models.add_weights(models.byte_level(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def plain_engine(tiny_folder):
    with sglang(tiny_folder, INCREMENTAL) as url:
        yield url


@pytest.fixture(scope="session")
def parsing_engine(tiny_folder):
    """Cumulative, and with a reasoning parser of its own."""
    with sglang(tiny_folder, "--reasoning-parser", "qwen3") as url:
        yield url


@pytest.fixture(scope="session", params=["plain_engine", "parsing_engine"])
def tiny(request):
    with serving("--backend", request.getfixturevalue(request.param)) as server:
        yield server
