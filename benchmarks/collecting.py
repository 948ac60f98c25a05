"""Collects many samples from a scripted engine, and reads a large file of rows with `stats`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.settings import ModelSettings

from . import load, processes
from .engine import Script
from .environments import variables
from .workloads import DEFAULT_MODEL, Writer, model_folder

_TOKENS = 200
_PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
_PEAK += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collecting", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="folder or name of a Qwen3 tokenizer (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="a hundredth of the size, to see that it works")
    arguments = parser.parse_args()
    samples, size = (1_000, 10**7) if arguments.quick else (100_000, 10**9)
    prepare_imports(ModelSettings(), None)
    folder = model_folder(arguments.model)
    ids = Writer(folder).workload("reasoning", _TOKENS).ids

    with tempfile.TemporaryDirectory() as scratch, processes.engine() as engine:
        uvloop.run(_script(engine, ids))
        source, rows = Path(scratch, "questions.jsonl"), Path(scratch, "questions", "raw_responses.jsonl")
        source.write_text("".join(json.dumps({"prompt": f"Question {n}. " * 10}) + "\n" for n in range(samples)))
        command = ["collect", str(source), "--out", scratch, "--backend", engine.url(""), "--model", str(folder)]
        _, seconds, megabytes = _measure(*command, "--logprobs")
        with rows.open("rb") as file:
            found = sorted(int(row["sample_id"]) for row in map(json.loads, file) if row["output_ids"] == ids)
        if found != list(range(1, samples + 1)):
            sys.exit(f"{len(found):,} whole rows do not make up the {samples:,} samples, each once")
        print(f"collect: {samples:,} samples of {_TOKENS} tokens in {seconds:.0f} s, peaking at {megabytes:.0f} MB")

        copies, large = -(-size // rows.stat().st_size), Path(scratch, "large.jsonl")
        with large.open("wb") as file:
            subprocess.run(["cat", *[rows] * copies], stdout=file, check=True)
        output, seconds, megabytes = _measure("stats", str(large), "--json")
        if json.loads(output)["datasets"][0]["total_tokens"] != copies * samples * _TOKENS:
            sys.exit(f"stats miscounted: {output}")
        print(f"stats: {large.stat().st_size / 1e9:.2f} GB in {seconds:.1f} s, peaking at {megabytes:.0f} MB")


async def _script(engine: processes.Server, ids: list[int]) -> None:
    async with load.session() as http:
        await load.set_scripts(http, engine, [Script(ids)])


def _measure(*arguments: str) -> tuple[str, float, float]:
    """A command's output, wall time and peak memory. A small parent keeps this process's memory out of the peak."""
    started, command = time.monotonic(), [sys.executable, "-c", _PEAK, sys.executable, "-m", "tokenkeep_frontend"]
    result = subprocess.run([*command, *arguments], env=variables(), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr[-2000:])
    output, _, kilobytes = result.stdout.rstrip().rpartition("\n")
    return output, time.monotonic() - started, int(kilobytes) * 1024 / 1e6


if __name__ == "__main__":
    main()
