import pytest

from support.episodes import Rollout
from support.processes import serving


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "episodes.db"


@pytest.fixture(scope="package")
def keeping(engine, store):
    with serving("--backend", engine.url, "--episodes", store) as server:
        yield server


@pytest.fixture
def rollout(keeping, engine, tokens):
    return Rollout(keeping.http, engine, tokens)
