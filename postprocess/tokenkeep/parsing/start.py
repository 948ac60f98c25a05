"""Where the output starts, as the end of the prompt decides."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..declarations import literals, markers_of
from ..events import Step
from ..formats import Format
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
    """How many leading newlines of the output still count as markup after the prompt's last marker."""
    after_block: bool = False
    """The prompt closed a block, as templates do to switch thinking off."""
    after_opener: bool = False
    """The prompt opened a block, and nothing is in it yet."""
    in_wrapper: bool = False
    """The prompt has the marker that opens an answer."""


def find_start(vocabulary: Vocabulary, options: Options, format: Format, prompt_ids: Sequence[int]) -> Start:
    block, calls = format.block, format.calls
    if not block and not (calls and options.continue_final_message):
        return Start("fresh", 0)
    if options.continue_final_message and turn_ends_in_call(vocabulary, options, format, prompt_ids):
        raise ValueError(PREFILL_IN_CALL)

    scanner = _open_turn(vocabulary, options, format, prompt_ids)
    after_marker = 0
    reasoning = False
    opener, closer = block.pair if block else (b"", b"")
    ends = closer, *format.after_reasoning
    while block and (marker := scanner.find(scanner.markers(*ends if reasoning else (opener,)))):
        if reasoning and marker != closer:
            reasoning, after_marker = False, scanner.position
            break
        words = len(scanner.data[after_marker or _after_header(scanner) : scanner.position].split())
        # Before the first marker, one word may be the role's name, and only a prefill can have put more there.
        after_answer = words > 0 if after_marker else options.continue_final_message and words > 1
        if after_answer and not reasoning:
            break  # once the answer has begun, a reasoning opener is plain text
        reasoning = not reasoning
        scanner.position = after_marker = scanner.position + len(marker)
    scanner.position = after_marker
    wrapper = scanner.find(scanner.markers(*literals((block.answer_open,)))) if block and not reasoning else None
    if wrapper:
        after_marker = scanner.position + len(wrapper)
    rest = scanner.data[after_marker:]
    newlines = max(0, FRAMING - len(rest)) if after_marker and not rest.strip(b"\n") else 0
    # Without a marker, `rest` may be only the role's name.
    answered = rest.strip() and (after_marker or options.continue_final_message)
    if reasoning:
        return Start("reasoning", newlines, after_opener=not rest.strip())
    return Start("answer" if answered else "fresh", newlines, after_block=bool(after_marker), in_wrapper=bool(wrapper))


def _after_header(scanner: Scanner) -> int:
    """Where the last added token before this place ends. A role's header may be built of a marker's tokens."""
    ledger = scanner.ledger
    starts = [start for start in ledger.added if start < scanner.position]
    return starts[-1] + len(ledger.vocabulary.pieces[ledger.added[starts[-1]]]) if starts else 0


def _open_turn(vocabulary: Vocabulary, options: Options, format: Format, prompt_ids: Sequence[int]) -> Scanner:
    """The prompt after its last role token, so that a marker in a user's message opens nothing."""
    markers = markers_of(format.block, format.calls)
    start = len(prompt_ids)
    for token in reversed(prompt_ids):
        if token in vocabulary.added and not any(vocabulary.pieces[token].strip() in marker for marker in markers):
            break
        start -= 1
    turn = Ledger(vocabulary)
    turn.append(Step(prompt_ids[start:]))
    scanner = Scanner(turn, options.markers)
    scanner.limit, scanner.ending = len(turn.raw), "length"
    return scanner


def turn_ends_in_call(vocabulary: Vocabulary, options: Options, format: Format, prompt_ids: Sequence[int]) -> bool:
    calls = format.calls
    if not calls or not options.tools:
        return False
    scanner = _open_turn(vocabulary, options, format, prompt_ids)
    if calls.bare and calls.is_list and _ends_in_bare_list(scanner.data, options):
        return True
    if calls.bare and (named := re.match(rb'\s*\{\s*"name"\s*:\s*"([^"]*)', scanner.data)):
        return any(tool["function"]["name"].encode().startswith(named[1]) for tool in options.tools)
    # An opener in reasoning that has closed was a draft.
    closers = (*literals(calls.section_close or calls.tail)[-1:], *(format.block.pair[1:] if format.block else ()))
    markers = scanner.markers(calls.opener, *closers)
    inside = False
    while marker := scanner.find(markers):
        inside = marker == calls.opener
        scanner.position += len(marker)
    return inside


def _ends_in_bare_list(turn: bytearray, options: Options) -> bool:
    begun = max(turn.rfind(b"[%s(" % tool["function"]["name"].encode()) for tool in options.tools)
    return begun > turn.rfind(b")]")
