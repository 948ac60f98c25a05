"""Imports go one way."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FRONTEND = ROOT / "frontend/tokenkeep_frontend"
LAYERS = [
    {"__init__", "__main__"},
    {"commands"},
    {"server", "collection", "inspection"},
    {"recordings"},
    {"api", "episodes"},
    {"generation"},
    {"engines"},
    {"model"},
    {"prompt"},
    {"encoding"},
    {"pacing", "files", "settings", "terminal"},
    {"core"},
    {"errors"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imports_of(path):
    """Every module that a file names, within a function or under TYPE_CHECKING too."""
    package = ".".join(path.relative_to(FRONTEND.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_a_part_imports_only_from_the_layers_below_it(part):
    paths = [*FRONTEND.glob(f"{part}.py"), *FRONTEND.glob(f"{part}/**/*.py")]
    used = {name.split(".")[1] for path in paths for name in imports_of(path) if name.startswith("tokenkeep_frontend.")}
    assert paths and [other for other in used - {part} if DEPTH[other] <= DEPTH[part]] == []


def test_every_part_has_a_layer_and_few_lie_loose():
    assert {path.relative_to(FRONTEND).parts[0].removesuffix(".py") for path in FRONTEND.rglob("*.py")} == DEPTH.keys()
    assert len(list(FRONTEND.glob("*.py"))) <= 6
