"""The signs that a server lost something."""

from collections.abc import Iterator

from msgspec import Struct

from tokenkeep.formats import REASONING_FORMATS, TOOL_FORMATS, Calls, literals, markers_of

from .received import Received, ReceivedChoice

_CALLS = [calls for calls in TOOL_FORMATS.values() if isinstance(calls, Calls)]
_MARKERS = {
    "reasoning": markers_of(*REASONING_FORMATS.values()),
    "call": (*(calls.opener for calls in _CALLS), *(literals(calls.tail)[-1] for calls in _CALLS if calls.tail)),
}


class Finding(Struct, frozen=True):
    code: str
    message: str
    choice: int | None = None


def find(received: Received, *, logprobs_asked: bool) -> list[Finding]:
    findings = [Finding("error", f"the server sent an error: {message}") for message in received.errors]
    scored = logprobs_asked or any(choice.entries for choice in received.choices.values())
    for index, choice in sorted(received.choices.items()):
        counted = received.completion_tokens if len(received.choices) == 1 else None
        problems = [*_token_problems(choice, counted, scored=scored), *_text_problems(choice)]
        findings += (Finding(code, message, index) for code, message in problems)
    entries = sum(len(choice.entries) for choice in received.choices.values())
    if scored and entries < (received.completion_tokens or 0) and all(f.code != "missing_logprobs" for f in findings):
        findings.append(
            Finding("missing_logprobs", f"fewer logprobs than tokens: {entries} for {received.completion_tokens}")
        )
    sent = received.prompt_sent
    if (times := sent[None] + max((sent[index] for index in received.choices), default=0)) > 1:
        findings.append(Finding("prompt_ids_repeated", f"the prompt IDs were sent {times} times"))
    return findings


def _token_problems(choice: ReceivedChoice, counted: int | None, *, scored: bool) -> Iterator[tuple[str, str]]:
    entries, ids = choice.entries, choice.ids
    tokens = max(counted or 0, len(ids), len(entries) if ids and not counted else 0)
    # With EOS kept, the last entry lies beyond the text. Calls leave no such sign.
    ends_in_text = bool(entries) and bool(choice.content) and choice.raw.endswith(choice.content.encode()[-8:])
    lacks_eos = ends_in_text and choice.finish_reason == "stop" and not isinstance(choice.matched, str)
    if scored and len(entries) < tokens:
        which = "; that of the EOS is lost" if lacks_eos else ""
        yield "missing_logprobs", f"fewer logprobs than tokens: {len(entries)} for {tokens}{which}"
    elif lacks_eos and not tokens and entries[-1].raw and isinstance(choice.matched, int):
        yield "missing_logprobs", f"fewer logprobs than tokens: that of the EOS ({choice.matched}) is lost"
    elif tokens and len(entries) > tokens:
        yield "extra_logprobs", f"more logprobs than tokens: {len(entries)} for {tokens}"
    if ids and len(ids) < tokens:
        yield "missing_ids", f"fewer IDs than tokens: {len(ids)} for {tokens}"
    for position, (token, entry) in enumerate(zip(ids, entries, strict=False)):
        if entry.token_id not in (None, token):
            yield (
                "ids_disagree",
                f"IDs disagree with logprobs: token {position} is {token}, but its logprob is of {entry.token_id}",
            )
            break


def _text_problems(choice: ReceivedChoice) -> Iterator[tuple[str, str]]:
    if raw := choice.raw:
        for kind, text in ("reasoning", choice.reasoning), ("content", choice.content):
            # Hidden tokens may lie anywhere in the text, so it need only be there in order.
            characters = iter(raw.decode(errors="replace"))
            lost = next((at for at, char in enumerate(text) if char != "\ufffd" and char not in characters), None)
            if lost is not None:
                yield "bytes_miss_text", f"the logprobs' bytes miss some of the {kind}, at {text[lost : lost + 20]!r}"
    for kind, markers in _MARKERS.items():
        if left := [marker.decode() for marker in markers if marker.decode() in choice.content]:
            yield f"{kind}_in_content", f"{kind} markers are left in the content: {', '.join(dict.fromkeys(left))}"
    if not choice.finish_reason:
        yield "no_finish", "the reply ends without a finish_reason"
    if choice.text_after_finish:
        yield "text_after_finish", "text came after the finish_reason"
