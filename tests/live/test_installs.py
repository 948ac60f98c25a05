"""Each way of installing gives a server, a client and the pages, from outside the checkout and without PyTorch."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from live.conftest import without_admin_key
from support.engine import Script
from support.processes import HELLO, KEEP_ALL, background, free_port, status_of, wait_until_up

CHECKOUT = Path(__file__).resolve().parents[2]
TRAINER = """
import sys
from pathlib import Path

import httpx
import tokenkeep
from tokenkeep.client import Client

assert Path(tokenkeep.__file__).is_relative_to(sys.prefix)
with Client(sys.argv[1], key=Path("episodes.db.key").read_text()) as client, client.episode() as rollout:
    question = {"messages": [{"role": "user", "content": "What goes with jam?"}]}
    key = {"Authorization": f"Bearer {rollout.api_key}"}
    httpx.post(f"{rollout.base_url}/chat/completions", json=question, headers=key, trust_env=False).raise_for_status()
    (sample,) = rollout.finish(reward=0.625)
print(rollout.id, *sample.input_ids[sample.loss_mask == 1])
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves(engine, tokens, tmp_path, monkeypatch, source):
    def call(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "venv")
    pip, tokenkeep = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/tokenkeep"
    if source == "wheel":
        call(pip, "wheel", "--quiet", "--no-deps", CHECKOUT)
    call(pip, "install", "--quiet", next(tmp_path.glob("*.whl"), f"git+file://{CHECKOUT}"))

    engine.play(Script(ids := tokens("tea<|im_end|>")))
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [tokenkeep, "serve", "--backend", engine.url, "--port", port, "--episodes", "episodes.db"]
    with background(command, cwd=tmp_path) as server:
        wait_until_up(server, lambda: status_of(f"{url}/health") == 200)
        reply = httpx.post(f"{url}/v1/chat/completions", json={"messages": HELLO, **KEEP_ALL}, trust_env=False)
        assert reply.json()["choices"][0]["token_ids"] == ids
        call(tokenkeep, "inspect", "--url", url, "--html", "reply.html")
        episode, *trained = call(tmp_path / "venv/bin/python", "-c", TRAINER, url).split()
        assert list(map(int, trained)) == ids

    call(tokenkeep, "inspect", "episodes.db", "--episode", episode[:6], "--html", "episode.html")
    call(tokenkeep, "episodes", "episodes.db", "--html", "run.html")
    episode_page, run_page = ((tmp_path / name).read_text() for name in ("episode.html", "run.html"))
    assert "What goes with jam?" in episode_page and 'href="#turn-1"' in episode_page
    assert "0.625" in run_page and "<svg" in run_page

    command = [tokenkeep, "serve", "--model", engine.model, "--port", "0"]
    alone = subprocess.run(command, env=without_admin_key(), capture_output=True, text=True, check=False)
    assert alone.returncode == 2 and "`local` extra" in alone.stderr
