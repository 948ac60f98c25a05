"""Reading scripted calls, for the tests of slips."""

from hypothesis import settings

from support.writers import parsers_of, write_turn
from tokenkeep import Completion
from tokenkeep.parsing.bodies.json import INVALID, load
from tokenkeep.testing import Stream

TYPES = {"text": "string", "name": "string", "count": "integer", "dry": "boolean", "map": "object", "list": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("sh", "fs.read-file")]
CALL = ("sh", {"text": "rm a > b", "dry": True, "name": "x"})
REPAIRED = ["repaired_call"]
EXAMPLES = settings(max_examples=settings().max_examples // 10)


def script(style, output, **options):
    return Stream.script(output, **{"tools": TOOLS, **parsers_of(style), **options})


def summary(result):
    """Arguments that no client could run are None."""
    found = [(call.name, None if (value := load(call.arguments)) is INVALID else value) for call in result.calls]
    return result.content, found, [warning.code for warning in result.finish.warnings]


def read(style, output, **options):
    return summary(Completion.of(script(style, output, **options).deltas()))


def read_by_the_laws(style, output, **options):
    return summary(script(style, output, **options).assert_laws())


def written(style, *calls):
    return write_turn(style, "", "", calls)
