"""Runs a check that starts `tokenkeep` on stores in files, with a PostgreSQL database in place of each file.

    python -m tests.support.on_postgres CHECK.py [ARGUMENT ...]

A server that is to make its own trainer's key keeps its file, since only a file has one beside it.
"""

import runpy
import subprocess
import sys
from pathlib import Path

from benchmarks.postgres import Postgres


def main(postgres):
    urls = {}

    class Popen(subprocess.Popen):
        def __init__(self, command, *others, **options):
            command = list(map(str, command))
            if "--episodes" in command and "--trainer-key" in command:
                path = command[command.index("--episodes") + 1]
                urls[path] = urls.get(path) or postgres.new_database()
            super().__init__([urls.get(word, word) for word in command], *others, **options)

    subprocess.Popen = Popen
    sys.argv.pop(0)
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        assert urls, "the check opened no store"
        print(f"on PostgreSQL: {len(urls)} stores")


if __name__ == "__main__":
    with Postgres() as running:
        main(running)
