"""Markers and ends of turns that were delivered as text."""

from collections.abc import Iterator

from .dropped import Problem
from .markup import CALL_MARKERS, END_OF_TURN, REASONING_MARKERS, SPECIAL, TAG, without_code
from .received import Received, ReceivedChoice


def leftovers(choice: ReceivedChoice, received: Received) -> Iterator[Problem]:
    content, eos = without_code(choice.content), leaked_eos(choice)
    if eos:
        yield "eos_in_content", f"the end of the turn was delivered as text: {eos}"
    parses_reasoning = received.parses_reasoning
    if parses_reasoning is None:
        # Where tokenkeep's own spans show no reasoning, the markers are content because nothing was to parse them.
        parses_reasoning = choice.ours.spans is None or bool(choice.reasoning)
    kinds = (
        ("reasoning", REASONING_MARKERS, parses_reasoning),
        ("call", CALL_MARKERS, received.parses_calls is not False),
    )
    for kind, markers, is_parsed in kinds:
        if is_parsed and (left := [marker for marker in markers if marker in content and marker != eos]):
            yield f"{kind}_in_content", f"{kind} markers are left in the content: {', '.join(left)}"


def leaked_eos(choice: ReceivedChoice) -> str | None:
    pieces = [piece.decode(errors="replace") for piece in choice.pieces]
    text = (choice.content or choice.reasoning).rstrip()
    if isinstance(choice.matched, str) or (choice.ours.stop and choice.ours.stop.kind != "eos"):
        return None  # a request can ask to keep its stop in the text
    has_stopped = choice.finish_reason in ("stop", "tool_calls")
    if not any(pieces):
        ending = next((end[0] for end in END_OF_TURN.finditer(text) if end.end() == len(text)), None)
        # In HTML, `</s>` closes `<s>`.
        return ending if has_stopped and ending and not (ending == "</s>" and "<s>" in text) else None
    last = pieces[-1]
    is_named = bool(choice.ours.stop) or (choice.matched is not None and choice.last_id == choice.matched)
    is_eos = has_stopped and (TAG if is_named else SPECIAL).fullmatch(last)
    # The model may also have spelled it out, just before the real one.
    if (
        is_eos
        and text.endswith(last)
        and f"{choice.reasoning}{choice.content}".count(last) >= "".join(pieces).count(last)
    ):
        return last
    if choice.ours.spans is not None:  # tokenkeep goes past an EOS, and shows it, only when asked to
        return None
    shown = without_code(text)
    ends = (piece for piece in pieces[:-1] if END_OF_TURN.fullmatch(piece) and piece not in REASONING_MARKERS)
    return next((piece for piece in ends if piece in shown), None)
