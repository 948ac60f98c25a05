import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from tokenizers import Tokenizer

from support import frontend, models, processes
from support.engine import Engine
from support.processes import serving

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--fresh-processes", action="store_true", help="Start a new interpreter for every command.")
    parser.addoption("--postgres", action="store_true", help="Run the tests of stores, and no others, on PostgreSQL.")


def pytest_configure(config):
    if config.getoption("fresh_processes"):
        processes.forks = False


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("postgres"):
            has_store = "new_store" in item.fixturenames and not item.get_closest_marker("sqlite")
            return has_store or item.get_closest_marker("postgres")
        return not item.get_closest_marker("postgres")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of PyTorch and transformers


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """For one file, starting workers takes longer than they save."""
    files = {Path(argument.partition("::")[0]) for argument in config.args}
    if len(files) == 1 and files.pop().is_file():
        return 0
    return os.cpu_count() + 1  # many tests wait for a server, which would leave a core idle


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return models.byte_level(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model(folder):
    return frontend.load(folder)


@pytest.fixture(scope="session")
def tokens(folder):
    """The IDs of pieces of text, each encoded apart. A number is an ID already."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda *pieces: [t for p in pieces for t in ([p] if isinstance(p, int) else tokenizer.encode(p).ids)]


@pytest.fixture(scope="session")
def engine(folder):
    with Engine(folder) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(engine):
    with serving("--backend", engine.url, fresh=True) as server:
        yield server


@pytest.fixture(scope="session")
def running_postgres():
    from benchmarks.postgres import Postgres

    with Postgres(fsync="off") as postgres:
        yield postgres


@pytest.fixture(scope="session")
def new_store(request, tmp_path_factory):
    """Gives the path or URL for a store that is not there yet."""
    if request.config.getoption("postgres"):
        return request.getfixturevalue("running_postgres").new_database
    return lambda: tmp_path_factory.mktemp("store") / "episodes.db"
