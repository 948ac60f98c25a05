"""The signs that a server lost something, or delivered markers as text."""

from collections.abc import Iterator

from msgspec import Struct

from .dropped import Problem, dropped
from .markup import CALL_MARKERS, END_OF_TURN, REASONING_MARKERS, SPECIAL, TAG, without_code
from .received import Received, ReceivedChoice

# Rounding can put a sure token's logprob a little above zero.
_HIGHEST_LOGPROB = 1e-3


class Finding(Struct, frozen=True):
    code: str
    message: str
    choice: int | None = None


def find(received: Received) -> list[Finding]:
    findings = [Finding("error", f"the server sent an error: {message}") for message in received.errors]
    scored = received.logprobs_asked or any(choice.has_logprobs for choice in received.choices.values())
    for index, choice in sorted(received.choices.items()):
        counted = received.completion_tokens if len(received.choices) == 1 else None
        problems = [*_count_problems(choice, counted, scored=scored), *_entry_problems(choice)]
        if choice.has_message:
            # Where the tokens' bytes are not whole, they cannot say what the message should have.
            problems += [*(list(_byte_problems(choice)) or dropped(choice)), *_leftovers(choice, received)]
            problems += _ending_problems(choice)
        findings += (Finding(code, message, index) for code, message in problems)
    entries = sum(len(choice.entries) for choice in received.choices.values())
    wants_all = scored and not any(choice.answer_only for choice in received.choices.values())
    is_reported = any(finding.code == "missing_logprobs" for finding in findings)
    if wants_all and entries < (received.completion_tokens or 0) and not is_reported:
        message = f"fewer logprobs than tokens: {entries} for {received.completion_tokens}"
        findings.append(Finding("missing_logprobs", message))
    sent = received.prompt_sent
    if (times := sent[None] + max((sent[index] for index in received.choices), default=0)) > 1:
        findings.append(Finding("prompt_ids_repeated", f"the prompt IDs were sent {times} times"))
    return findings


def _count_problems(choice: ReceivedChoice, counted: int | None, *, scored: bool) -> Iterator[Problem]:
    entries, ids = choice.entries, choice.ids
    tokens = max(counted or 0, len(ids), len(entries) if ids and not counted else 0)
    # If the last logprob ends with the content, that of the EOS is missing. This cannot be seen after a call.
    ends_in_text = bool(entries) and bool(choice.content) and choice.raw.endswith(choice.content.encode()[-8:])
    lacks_eos = ends_in_text and choice.finish_reason == "stop" and not isinstance(choice.matched, str)
    lacks_eos = lacks_eos and not _leaked_eos(choice)
    if choice.answer_only:
        if scored and choice.content and not entries:
            yield "missing_logprobs", "the answer has no logprobs"
    elif scored and len(entries) < tokens:
        which = "; that of the EOS is lost" if lacks_eos else ""
        yield "missing_logprobs", f"fewer logprobs than tokens: {len(entries)} for {tokens}{which}"
    elif lacks_eos and not tokens and entries[-1].raw and isinstance(choice.matched, int):
        yield "missing_logprobs", f"fewer logprobs than tokens: that of the EOS ({choice.matched}) is lost"
    elif tokens and len(entries) > tokens:
        yield "extra_logprobs", f"more logprobs than tokens: {len(entries)} for {tokens}"
    if ids and len(ids) < tokens:
        yield "missing_ids", f"fewer IDs than tokens: {len(ids)} for {tokens}"


def _entry_problems(choice: ReceivedChoice) -> Iterator[Problem]:
    logprobs = [entry.logprob for entry in choice.entries]
    if nulls := logprobs.count(None):
        first = logprobs.index(None)
        yield "null_logprobs", f"{nulls} of {len(logprobs)} logprobs are null or not finite, from token {first}"
    if above := [position for position, logprob in enumerate(logprobs) if (logprob or 0) > _HIGHEST_LOGPROB]:
        yield "positive_logprobs", f"{len(above)} of {len(logprobs)} logprobs are above zero, from token {above[0]}"
    for position, (token, entry) in enumerate(zip(choice.ids, choice.entries, strict=False)):
        if entry.token_id not in (None, token):
            difference = f"token {position} is {token}, but its logprob is of {entry.token_id}"
            yield "ids_disagree", f"IDs disagree with logprobs: {difference}"
            break


def _byte_problems(choice: ReceivedChoice) -> Iterator[Problem]:
    if not choice.raw or choice.ours.resumed_tokens:  # their text may begin in an earlier reply's tokens
        return
    entries = [*choice.echo, *choice.entries]
    raw = b"".join(entry.raw for entry in entries).decode(errors="replace")
    has_bytes = all(entry.has_bytes for entry in entries)

    def is_due(char: str) -> bool:
        return char != "\ufffd" if has_bytes else char.isascii() and not char.isspace()

    for kind, text in ("reasoning", "" if choice.answer_only else choice.reasoning), ("content", choice.content):
        # Hidden tokens may lie anywhere in the text, so it need only be there in order.
        characters = iter(raw)
        lost = next((at for at, char in enumerate(text) if is_due(char) and char not in characters), None)
        if lost is not None:
            yield "bytes_miss_text", f"the logprobs' bytes miss some of the {kind}, at {text[lost : lost + 20]!r}"


def _ending_problems(choice: ReceivedChoice) -> Iterator[Problem]:
    if not choice.finish_reason:
        yield "no_finish", "the reply ends without a finish_reason"
    if choice.text_after_finish:
        yield "text_after_finish", "text came after the finish_reason"


def _leftovers(choice: ReceivedChoice, received: Received) -> Iterator[Problem]:
    content, eos = without_code(choice.content), _leaked_eos(choice)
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


def _leaked_eos(choice: ReceivedChoice) -> str | None:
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
    is_all_shown = f"{choice.reasoning}{choice.content}".count(last) >= "".join(pieces).count(last)
    if is_eos and text.endswith(last) and is_all_shown:
        return last
    if choice.ours.spans is not None:  # tokenkeep goes past an EOS, and shows it, only when asked to
        return None
    shown = without_code(text)
    ends = (piece for piece in pieces[:-1] if END_OF_TURN.fullmatch(piece) and piece not in REASONING_MARKERS)
    return next((piece for piece in ends if piece in shown), None)
