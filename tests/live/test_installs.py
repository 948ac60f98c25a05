"""Each way of installing serves, and inspects, from outside the checkout and without PyTorch."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from live.conftest import without_admin_key
from support.engine import Script
from support.processes import HELLO, KEEP_ALL, background, free_port, status_of, wait_until_up

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves(engine, tokens, tmp_path, source):
    def call(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    call(sys.executable, "-m", "venv", "venv")
    pip, tokenkeep = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/tokenkeep"
    if source == "wheel":
        call(pip, "wheel", "--quiet", "--no-deps", CHECKOUT)
    call(pip, "install", "--quiet", next(tmp_path.glob("*.whl"), f"git+file://{CHECKOUT}"))

    engine.play(Script(ids := tokens("tea<|im_end|>")))
    url = f"http://127.0.0.1:{(port := free_port())}"
    with background([tokenkeep, "serve", "--backend", engine.url, "--port", port], cwd=tmp_path) as server:
        wait_until_up(server, lambda: status_of(f"{url}/health") == 200)
        reply = httpx.post(f"{url}/v1/chat/completions", json={"messages": HELLO, **KEEP_ALL}, trust_env=False)
        assert reply.json()["choices"][0]["token_ids"] == ids
        call(tokenkeep, "inspect", "--url", url, "--html", "page.html")
    command = [tokenkeep, "serve", "--model", engine.model, "--port", "0"]
    alone = subprocess.run(command, env=without_admin_key(), capture_output=True, text=True, check=False)
    assert alone.returncode == 2 and "`local` extra" in alone.stderr
