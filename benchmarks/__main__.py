"""Measures tokenkeep's CPU, latency and memory beside its peers. Fails on an incomplete reply, never on a time."""

import argparse
import compileall
import shlex
import sys
import time
from pathlib import Path

from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.settings import ModelSettings

from . import (
    bisecting,
    bursts,
    commands,
    duel,
    experts,
    fetching,
    growth,
    holding,
    large,
    library,
    real_engine,
    report,
)
from .bench import Bench
from .environments import ROOT
from .plot import plot
from .prompts import options
from .prompts import run as prompts
from .replies import Incomplete
from .runs import measuring as runs
from .streams import modes, overheads, peers, scaling
from .targets import targets
from .workloads import DEFAULT_MODEL, model_folder

PARTS = {
    "library": library.measure,
    "duel": duel.measure,
    "formats": library.measure_formats,
    "memory": holding.measure,
    "bisect": bisecting.measure,
    "streams": peers.measure,
    "modes": modes.measure,
    "scaling": scaling.measure,
    "prompts": prompts.measure,
    "sglang": real_engine.measure,
    "large": large.measure,
    "experts": experts.measure,
    "fetching": fetching.measure,
    "bursts": bursts.measure,
    "runs": runs.measure,
    "growth": growth.measure,
    "overheads": overheads.measure,
    "commands": commands.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="folder or name of a Qwen3 tokenizer (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="short and without repeats, to see that it works")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", metavar="DIR")
    options.add_flags(parser)
    arguments = parser.parse_args()
    out: Path = arguments.out
    out.mkdir(parents=True, exist_ok=True)

    for source in "frontend", "postprocess":  # as an install does, or a command's time could include compiling it
        compileall.compile_dir(ROOT / source, quiet=1)

    started = time.monotonic()
    prepare_imports(ModelSettings(), None)
    bench = Bench(model_folder(arguments.model), options.read_flags(arguments), quick=arguments.quick)
    for name in dict.fromkeys(arguments.only):
        print(f"{time.monotonic() - started:4.0f} s  {name}", file=sys.stderr)
        try:
            PARTS[name](bench)
        except Incomplete as error:
            sys.exit(f"A reply was incomplete in the {name} part: {error}")

    facts = {
        "command": f"`{shlex.join(['python', '-m', 'benchmarks', *sys.argv[1:]])}`",
        "hardware": report.hardware(),
        "duration": f"{time.monotonic() - started:.0f} s" + " (a quick run: too short to judge by)" * bench.quick,
    }
    verdicts = targets(bench.results, bench.length)
    markdown = report.as_markdown(facts, verdicts, bench.results)
    (out / "results.md").write_text(markdown, encoding="utf-8")
    (out / "results.json").write_bytes(report.as_json(facts, verdicts, bench.results))
    plot(bench.results, out / "results.png")
    print(markdown)


if __name__ == "__main__":
    main()
