import pytest

from support import models
from support.engine import Engine
from support.processes import serving


@pytest.fixture(scope="package")
def moe_engine(tmp_path_factory):
    with Engine(models.with_experts(models.byte_level(tmp_path_factory.mktemp("moe")))) as engine:
        yield engine


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="package")
def moe_store(new_store):
    return new_store()


@pytest.fixture(scope="package")
def moe(moe_engine, moe_store, home):
    flags = "--episodes", moe_store, "--record", home / "recordings", "--resume-timeout", 30
    with serving("--backend", moe_engine.url, *flags) as server:
        yield server


@pytest.fixture(scope="package")
def strict(moe_engine):
    """It does not try again."""
    with serving("--backend", moe_engine.url) as server:
        yield server
