"""Runs the real command, as a user does."""

import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx

from .forking import Forked

COMMAND = [sys.executable, "-m", "tokenkeep_frontend"]
HELLO = [{"role": "user", "content": "Hello"}]
KEEP_ALL = {"logprobs": True, "return_token_ids": True}
# Left to itself, each client of httpx first reads the system's certificates.
LOOPBACK = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
_NO_MODEL_RUNS = {"--backend", "--replay", "--dry-run"}
forks = sys.platform == "linux"
"""Whether commands may be forked. `pytest --fresh-processes` turns it off."""


def _start(command, stdout, stderr, *, fresh=False, **options):
    """Our own command is forked, unless it is to be `fresh`, has options for `Popen`, or may need PyTorch."""
    command = list(map(str, command))
    if forks and not (fresh or options) and command[: len(COMMAND)] == COMMAND:
        arguments = command[len(COMMAND) :]
        runs_locally = arguments[:1] in (["serve"], ["collect"]) and not _NO_MODEL_RUNS & {*arguments}
        if not runs_locally and "sglang" not in arguments:
            return Forked(arguments, stdout, stderr)
    return subprocess.Popen(command, stdout=stdout, stderr=stderr, start_new_session=True, **options)


def _end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(*arguments, **options):
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = _start([*COMMAND, *arguments], stdout, stderr, **options)
        try:
            process.wait(300)
        finally:
            _end(process)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), stderr.read())


def eventually(condition, seconds=60):
    """Waits for a state, however slow the machine. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def status_of(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, timeout=30, **LOOPBACK).status_code
    return None


def events_of(text):
    return [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data: {")]


@contextmanager
def background(command, **options):
    """Yields the process, with a `log()` of its output. Ends it and its children afterwards."""
    with tempfile.NamedTemporaryFile() as file:
        process = _start(command, file, file, **options)
        process.log = lambda: Path(file.name).read_text(errors="replace")
        try:
            yield process
        finally:
            _end(process)


def wait_until_up(process, condition, seconds=600):
    def is_up():
        assert process.poll() is None, process.log()[-4000:]
        return condition()

    return eventually(is_up, seconds)


class Server:
    def __init__(self, process, url):
        self.process, self.url, self.log = process, url, process.log
        self.http = httpx.Client(base_url=url, timeout=300, **LOOPBACK)

    @cached_property
    def openai(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def chat(self, **fields):
        return self.post("/v1/chat/completions", **{"messages": HELLO, **fields})

    def choice(self, **fields):
        response = self.chat(**fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]


@contextmanager
def serving(*flags, **options):
    is_keyless = "--trainer-key" not in flags and any("postgresql://" in str(flag) for flag in flags)
    flags += ("--trainer-key", "t") if is_keyless else ()
    with background([*COMMAND, "serve", "--port", 0, *flags], **options) as process:
        port = wait_until_up(process, lambda: re.search(r"Serving +http://\S+:(\d+)/v1", process.log()))[1]
        server = Server(process, f"http://127.0.0.1:{port}")
        if named := re.search(r"Trainer key in (.+)", process.log()):
            server.key_file = Path(named[1])
            server.http.headers["authorization"] = f"Bearer {server.key_file.read_text(encoding='utf-8-sig').strip()}"
        if is_keyless:
            server.http.headers["authorization"] = "Bearer t"
        with server.http:
            yield server
        if "openai" in vars(server):
            server.openai.close()


def add_up(text, index=0):
    """What a client makes of one choice of a chat stream."""
    total = {"content": "", "reasoning": "", "calls": {}, "ids": [], "entries": [], "prompts": [], "last": {}}
    for chunk in events_of(text):
        assert "error" not in chunk, chunk
        total["prompts"] += [chunk["prompt_token_ids"]] if "prompt_token_ids" in chunk else []
        for choice in (choice for choice in chunk["choices"] if choice["index"] == index):
            assert not total["last"].get("finish_reason"), "a chunk follows the finish"
            total["last"] = choice
            total["ids"] += choice.get("token_ids", [])
            total["entries"] += (choice["logprobs"] or {"content": []})["content"]
            for kind in "content", "reasoning":
                total[kind] += choice["delta"].get(kind, "")
            for part in choice["delta"].get("tool_calls", []):
                call = total["calls"].setdefault(part["index"], {"name": "", "arguments": ""})
                for key, value in part["function"].items():
                    call[key] += value
    return total


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def warnings_in(reply):
    """The codes in a choice, or in a reply of `/tokenize`."""
    return [warning["code"] for warning in reply.get("tokenkeep", {}).get("warnings", [])]


def scores(entries):
    return [(entry["token_id"], entry["logprob"]) for entry in entries]
