"""The documented GRPO loop, run as its reader would."""

import os
import re
import sys
from pathlib import Path

import httpx
import pytest

from live.conftest import INCREMENTAL, sglang
from support.processes import background, serving
from tokenkeep_frontend.settings import DEFAULT_MODEL

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "grpo.py"


def assert_learns(folder, *arguments, **variables):
    folder.mkdir()
    environment = os.environ | {"TMPDIR": str(folder), **variables}
    with background([sys.executable, EXAMPLE, *arguments], env=environment) as example:
        status, output = example.wait(1200), example.log()
        assert status == 0, output
        with pytest.raises(ProcessLookupError):  # no server is left behind
            os.killpg(example.pid, 0)
    print(output)
    before, after = map(float, re.findall(r"held out, \w+: (\S+)", output))
    gaps = [float(gap) for gap in re.findall(r"logprobs within (\S+)", output)]
    assert after > before
    assert len(gaps) == 6 and max(gaps) < 1e-3  # all but the first are of weights that were updated
    assert not list(folder.glob("*/weights"))


def test_it_learns_on_the_local_engine(tmp_path):
    assert_learns(tmp_path / "temporary")


def test_it_learns_on_sglang(tmp_path):
    """The engine is its own, since the weights change."""
    with (
        sglang(DEFAULT_MODEL, INCREMENTAL) as engine,
        serving("--backend", engine, "--episodes", tmp_path / "store") as server,
    ):
        key = server.key_file.read_text().strip()
        assert_learns(tmp_path / "temporary", server.url, TOKENKEEP_TRAINER_KEY=key)
        assert httpx.get(f"{engine}/model_info", trust_env=False).json()["weight_version"] == "6"
