import pytest

from support.episodes import Rollout
from support.processes import serving


@pytest.fixture(scope="package")
def store(new_store):
    return new_store()


@pytest.fixture
def own_store(new_store):
    return new_store()


@pytest.fixture(scope="package")
def keeping(engine, store):
    with serving("--backend", engine.url, "--episodes", store) as server:
        yield server


@pytest.fixture
def rollout(keeping, engine, tokens):
    return Rollout(keeping.http, engine, tokens)
