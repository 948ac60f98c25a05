"""Collects many samples from a scripted engine, some from a large Parquet file, and reads many rows with `stats`."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import uvloop

from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.settings import ModelSettings

from . import load, processes
from .engine import Script
from .environments import variables
from .workloads import DEFAULT_MODEL, Writer, model_folder

_TOKENS = 200
_MOST_MEGABYTES = 500
_COLUMN_BYTES = {"question": 100, "answer": 300}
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

        _collect_parquet(Path(scratch, "table.parquet"), 10 * samples, command[2:])


def _collect_parquet(path: Path, count: int, flags: list[str]) -> None:
    """All of it is read and shuffled. The cap ends the run after a hundredth, since no memory grows with the rows."""
    chance = random.Random(0)
    texts = {name: [chance.randbytes(size).hex(" ", 4) for _ in range(count)] for name, size in _COLUMN_BYTES.items()}
    pyarrow.parquet.write_table(pyarrow.table(texts), path, row_group_size=count)  # one group is the hardest case
    _, seconds, megabytes = _measure("collect", str(path), *flags, "--max-dataset-tokens", str(count // 100 * _TOKENS))
    size = path.stat().st_size / 1e6
    print(f"collect: from {count:,} rows of Parquet ({size:.0f} MB) in {seconds:.0f} s, peaking at {megabytes:.0f} MB")
    if megabytes > _MOST_MEGABYTES:
        sys.exit(f"that is more than {_MOST_MEGABYTES} MB")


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
