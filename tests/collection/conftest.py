import pytest

from support.collecting import ANSWER
from support.engine import Script
from tokenkeep_frontend.collection import run
from tokenkeep_frontend.collection.task import Task
from tokenkeep_frontend.settings import EngineSettings, ModelSettings


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def collect(engine, tokens, out):
    """A run in this process, which saves seconds of imports. Returns its exit status."""
    engine.play(Script(tokens(ANSWER)))

    def collect(*inputs, request=None, backend=engine.url, **options):
        task = Task(inputs=list(map(str, inputs)), request={"seed": 0, **(request or {})}, **options)
        return run.collect(task, out, ModelSettings(), EngineSettings(backend=backend))

    return collect
