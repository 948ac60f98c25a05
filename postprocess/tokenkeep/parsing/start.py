"""Where the output starts, as the end of the prompt decides."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..events import Step
from ..formats import Calls, Format, literals, markers_of
from ..ledger import Ledger
from ..options import Options
from ..vocabulary import Vocabulary
from .base import FRAMING
from .scanner import Scanner

PREFILL_IN_CALL = "the final message ends inside a tool call, which cannot be continued"


class Start(NamedTuple):
    place: Literal["fresh", "reasoning", "answer"]
    """In a `fresh` turn, reasoning may still open."""
    newlines: int
    """How many newlines may yet be framing of a marker in the prompt."""
    after_block: bool = False
    """The prompt closed a block, as templates do to switch thinking off."""


def find_start(vocabulary: Vocabulary, options: Options, format: Format, prompt_ids: Sequence[int]) -> Start:
    block, calls = format.block, format.calls
    if not block and not (calls and options.continue_final_message):
        return Start("fresh", 0)
    turn = _open_turn(vocabulary, prompt_ids, markers_of(block, calls))
    scanner = Scanner(turn, options.markers)
    scanner.limit, scanner.ending = len(turn.raw), "length"
    if calls and options.tools and options.continue_final_message and _ends_in_call(scanner, calls, options):
        raise ValueError(PREFILL_IN_CALL)

    scanner.position = after_marker = 0
    reasoning = False
    opener, closer = markers_of(block) or (b"", b"")
    while block and (marker := scanner.find(scanner.markers(closer if reasoning else opener))):
        words = len(turn.raw[after_marker : scanner.position].split())
        # Before the first marker, one word may be the role's name, and only a prefill can have put more there.
        after_answer = words > 0 if after_marker else options.continue_final_message and words > 1
        if after_answer and not reasoning:
            break  # an opener is text there
        reasoning = not reasoning
        scanner.position = after_marker = scanner.position + len(marker)
    rest = turn.raw[after_marker:]
    newlines = max(0, FRAMING - len(rest)) if after_marker and not rest.strip(b"\n") else 0
    # Without a marker, `rest` may be only the role's name.
    answered = rest.strip() and (after_marker or options.continue_final_message)
    if reasoning:
        return Start("reasoning", newlines)
    return Start("answer" if answered else "fresh", newlines, after_block=bool(after_marker))


def _open_turn(vocabulary: Vocabulary, prompt_ids: Sequence[int], markers: Sequence[bytes]) -> Ledger:
    """The prompt after its last role token, so that a marker in a user's message opens nothing."""
    start = len(prompt_ids)
    for token in reversed(prompt_ids):
        if token in vocabulary.added and not any(vocabulary.pieces[token].strip() in marker for marker in markers):
            break
        start -= 1
    turn = Ledger(vocabulary)
    turn.append(Step(prompt_ids[start:]))
    return turn


def _ends_in_call(scanner: Scanner, calls: Calls, options: Options) -> bool:
    if calls.bare and (named := re.match(rb'\s*\{\s*"name"\s*:\s*"([^"]*)', scanner.data)):
        return any(tool["function"]["name"].encode().startswith(named[1]) for tool in options.tools)
    markers = scanner.markers(calls.opener, *literals(calls.section_close or calls.tail)[-1:])
    inside = False
    while marker := scanner.find(markers):
        inside = marker == calls.opener
        scanner.position += len(marker)
    return inside
