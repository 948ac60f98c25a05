"""A command starts quickly because it imports only what it needs."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import run

DATA = Path(__file__).parent.parent / "data"
ROWS = DATA / "collected-2/questions/raw_responses.jsonl"
RECORDING = DATA / "recordings/version-2.jsonl"
COMMANDS = ["serve", "collect", "stats", "episodes", "replay", "inspect"]
HEAVY = {
    *("asyncio", "httpx", "jinja2", "msgspec", "numpy", "rich", "sqlite3", "tokenkeep.parsing"),
    *("datasets", "fastokens", "psycopg", "pyarrow", "torch", "transformers", "uvicorn"),
}


def heavy_imports(program, *arguments):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{report}; {program}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return HEAVY.intersection(result.stderr.split())


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        (["--version"], set()),
        (["--help"], set()),
        (["serve", "--help"], {"msgspec"}),
        (["collect", "--help"], {"msgspec"}),
        (["stats", ROWS], {"msgspec"}),
        (["replay", RECORDING], {"msgspec", "numpy", "asyncio", "tokenkeep.parsing"}),
    ],
)
def test_a_command_imports_no_more_than_it_needs(arguments, needed):
    assert heavy_imports("from tokenkeep_frontend.commands.cli import main; main()", *arguments) == needed


def test_the_parsers_are_imported_only_with_the_keeper():
    assert heavy_imports("import tokenkeep") == {"msgspec"}
    assert heavy_imports("from tokenkeep import Keeper") == {"msgspec", "tokenkeep.parsing"}
    assert heavy_imports("import tokenkeep.client") - {"rich"} == {"msgspec", "numpy", "asyncio", "httpx"}


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_the_help_lists_every_command(arguments):
    result = run(*arguments)
    lines = (result.stdout + result.stderr).partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_its_own_help(name):
    result = run(name, "--help")
    assert result.returncode == 0 and f" {name} [OPTIONS]" in result.stdout.splitlines()[0]


def test_a_misspelled_command_is_refused_with_the_nearest():
    result = run("stat")
    assert result.returncode == 2 and "Did you mean 'stats'?" in result.stderr
