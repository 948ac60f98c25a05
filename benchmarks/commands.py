"""What the commands cost from start to exit."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec

from . import processes, texts
from .bench import Bench
from .engine import Script
from .load import CHAT
from .processes import Server
from .replies import Incomplete

TABLE, CPU = "Commands, from start to exit", "ms of CPU"

_SHORT = 200  # tokens, of a prompt and of its reply
_TOKENKEEP = "-m", "tokenkeep_frontend"


class _Command(NamedTuple):
    name: str
    arguments: list[str]
    """For Python."""
    expected: str
    """In its output."""


def measure(bench: Bench) -> None:
    bench.results.note(TABLE, "A prompt is code, and its reply is as many tokens of prose, with logprobs.")
    bench.results.note(TABLE, f"A row has {_SHORT} tokens of each.")
    with tempfile.TemporaryDirectory() as scratch, processes.engine() as engine:
        commands = [
            _Command("`--version`", [*_TOKENKEEP, "--version"], "tokenkeep "),
            _Command("`--help`", [*_TOKENKEEP, "--help"], "inspect"),
            _Command("`import tokenkeep.client`", ["-c", "from tokenkeep.client import pad; print(pad)"], "pad"),
            *_collect(bench, engine, Path(scratch)),
            *_record(bench, engine, Path(scratch)),
        ]
        for _ in bench.repeats(5):
            for command in commands:
                _time(bench, command)


def _collect(bench: Bench, engine: Server, folder: Path) -> list[_Command]:
    """Times `collect`, and returns the commands that read its rows."""
    reader, commands = _script(bench, engine, _SHORT), []
    flags = ["--out", str(folder), "--backend", engine.url(""), "--model", str(bench.folder), "--logprobs"]
    flags.append("--allow-empty-reasoning")
    for count, size in (1, "one row"), (bench.length, f"{bench.length:,} rows"):
        source, rows = folder / f"{count}.jsonl", str(folder / str(count) / "raw_responses.jsonl")
        source.write_text("".join(json.dumps({"prompt": reader.read(_SHORT)}) + "\n" for _ in range(count)))
        tokens = f" {count * _SHORT:,} tokens"
        _time(bench, _Command(f"`collect` of {size}", [*_TOKENKEEP, "collect", str(source), *flags], tokens))
        commands.append(_Command(f"`stats` on {size}", [*_TOKENKEEP, "stats", rows], tokens))
        if count == 1:
            first_word = texts.prose().split()[0]
            commands.append(_Command("`inspect` on one row", [*_TOKENKEEP, "inspect", rows], first_word))
    return commands


def _record(bench: Bench, engine: Server, folder: Path) -> list[_Command]:
    """Makes recordings, and returns the commands that replay them."""
    commands = []
    with processes.tokenkeep(bench.folder, engine, "--record", str(folder)) as server:
        for length, alternatives in (_SHORT, 0), (bench.length * 10, 0), (bench.length * 10, 5):
            size = f"{length:,} tokens" + (f" with {alternatives} alternatives" if alternatives else "")
            request_id = _ask(server, _script(bench, engine, length).read(length), alternatives)
            (path,) = folder.glob(f"*-{request_id}.jsonl")
            replay = [*_TOKENKEEP, "replay", str(path)]
            commands += [
                _Command(f"`replay` of {size}", replay, f'"completion_tokens":{length},'),
                _Command(f"`replay --stream --step 1` of {size}", [*replay, "--stream", "--step", "1"], "[DONE]"),
            ]
    return commands


def _script(bench: Bench, engine: Server, length: int) -> texts.Reader:
    """Has the engine answer with so many tokens of prose, and returns a reader of code for the prompts."""
    tokenizer = bench.writer.tokenizer
    prose = texts.Reader(texts.prose(), 0, tokenizer.backend_tokenizer).read(2 * length)
    scripts = msgspec.json.encode([Script([*tokenizer.encode(prose)[: length - 1], tokenizer.eos_token_id])])
    httpx.post(engine.url("/scripts"), content=scripts, trust_env=False).raise_for_status()
    return texts.Reader(texts.code(), 0, tokenizer.backend_tokenizer)


def _ask(server: Server, prompt: str, alternatives: int) -> str:
    """Returns the request's ID."""
    messages = [{"role": "user", "content": prompt}]
    body = {"messages": messages, "logprobs": True, "top_logprobs": alternatives, "stream": True}
    reply = httpx.post(server.url(CHAT), json=body, trust_env=False, timeout=180)
    if '"finish_reason":"stop"' not in reply.text:
        raise Incomplete(f"status {reply.status_code}: {reply.text[-2000:]}")
    return reply.headers["x-request-id"]


def _time(bench: Bench, command: _Command) -> None:
    seconds, result = processes.timed_python(*command.arguments)
    if result.returncode or command.expected not in result.stdout + result.stderr:
        problem = f"exited with {result.returncode}, and was to print {command.expected!r}"
        raise Incomplete(f"{command.name} {problem}: {result.stderr[-2000:]}")
    bench.results.add(TABLE, command.name, CPU, seconds * 1e3)
