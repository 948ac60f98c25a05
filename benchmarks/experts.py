"""What a long episode's routed experts cost: disk, time, and how long another stream has to wait."""

import json
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
import uvloop
from safetensors.numpy import load as load_tensors

from . import load, processes
from .bench import Bench
from .engine import Script
from .large import OTHER_RATE, OTHER_SECONDS, STALL
from .processes import AS_TRAINER, Server
from .replies import Incomplete
from .workloads import EXPERTS_SHAPE, expert_row

TABLE = "An episode with routed experts, beside a stream"
SIZE, SECONDS = "MB", "seconds"

Step = Callable[[aiohttp.ClientSession], Awaitable[list[bytes]]]


def measure(bench: Bench) -> None:
    length, turns = (2_000, 2) if bench.quick else (100_000, 10)
    answer, other = bench.writer.workload("plain", 100), bench.writer.workload("plain", 2)
    scripts = [Script(answer.ids), Script(other.ids[:1] * OTHER_RATE * OTHER_SECONDS, OTHER_RATE, timed=True)]
    bench.results.note(TABLE, f"About {length:,} tokens in {turns} turns, with {EXPERTS_SHAPE} experts for each.")
    with tempfile.TemporaryDirectory() as scratch, processes.engine() as engine:
        folder, store = _with_experts(bench.folder, Path(scratch, "model")), Path(scratch, "store")
        with processes.tokenkeep(folder, engine, *processes.keeping(store)) as server:
            steps: dict[str, Step] = {
                "storing its turns": partial(_play, server, length, turns),
                "fetching safetensors": partial(_fetch, server, "safetensors"),
                "fetching JSON": partial(_fetch, server, "json"),
            }
            for row, step in steps.items():
                parts, seconds, stall = uvloop.run(_drive(server, engine, scripts, other.request(0), step))
                size = sum(map(len, parts)) or sum(path.stat().st_size for path in Path(scratch).glob("store*"))
                if row == "fetching safetensors":
                    _check(b"".join(parts), length)
                for column, value in (SIZE, size / 1e6), (SECONDS, seconds), (STALL, stall * 1e3):
                    bench.results.add(TABLE, row, column, value)


def _with_experts(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    folder.chmod(0o755)
    layers, chosen = EXPERTS_SHAPE
    config = {"model_type": "qwen3_moe", "vocab_size": 151936, "max_position_embeddings": 1 << 18}
    (folder / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": layers, "num_experts_per_tok": chosen})
    )
    return folder


async def _drive(
    server: Server, engine: Server, scripts: list[Script], other: dict[str, object], step: Step
) -> tuple[list[bytes], float, float]:
    async with load.session() as http:
        await load.set_scripts(http, engine, scripts)
        async with load.beside_a_stream(http, server, engine, other) as delays:
            started = time.monotonic()
            parts = await step(http)
            seconds = time.monotonic() - started
    return parts, seconds, max(delays)


async def _play(server: Server, length: int, turns: int, http: aiohttp.ClientSession) -> list[bytes]:
    url, messages = server.url("/episodes/long"), []
    async with http.put(url, json={"columns": {"routed_experts": True}}, headers=AS_TRAINER, raise_for_status=True):
        pass
    for _ in range(turns):
        messages.append({"role": "user", "content": " word" * (length // turns)})
        async with http.post(url + load.CHAT, json={"messages": messages, "seed": 0}, raise_for_status=True) as reply:
            messages.append((await reply.json())["choices"][0]["message"])
    return []


async def _fetch(server: Server, kind: str, http: aiohttp.ClientSession) -> list[bytes]:
    async with http.get(
        server.url(f"/episodes/long?format={kind}"), headers=AS_TRAINER, raise_for_status=True
    ) as response:
        return [data async for data in response.content.iter_any()]


def _check(data: bytes, length: int) -> None:
    tensors = load_tensors(data)
    experts = tensors["0.routed_experts"]
    if not len(experts) == len(tensors["0.input_ids"]) >= length or not np.all(experts[:-1] == expert_row()):
        raise Incomplete("the sample lacks experts")
