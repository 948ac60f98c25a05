"""What inspection shows, in a form that the terminal, the page and `--json` share."""

from itertools import accumulate, pairwise, zip_longest

from msgspec import Struct

from .findings import Finding, find
from .received import Received, ReceivedChoice


class Token(Struct):
    id: int | None
    text: str | None
    logprob: float | None
    part: str = "unknown"
    eos: bool = False
    cut: int | None = None
    """The byte of this token at which a stop string or stop token begins."""


class ChoiceReport(Struct):
    index: int
    finish_reason: str | None
    reasoning: str
    content: str
    tool_calls: list[dict[str, str]]
    warnings: list[dict[str, str]]
    logprobs_after_finish: int
    tokens: list[Token]


class Report(Struct):
    source: str
    streamed: bool
    fields: dict[str, int]
    """In how many chunks each field had a value."""
    completion_tokens: int | None
    choices: list[ChoiceReport]
    findings: list[Finding]


def report_on(received: Received, source: str, pieces: dict[int, bytes], *, logprobs_asked: bool) -> Report:
    """`pieces` gives the bytes of tokens that came without a logprob, where they are known."""
    choices = [
        ChoiceReport(
            index,
            choice.finish_reason,
            choice.reasoning,
            choice.content,
            list(choice.calls.values()),
            choice.ours.warnings,
            choice.late_logprobs,
            _tokens(choice, pieces),
        )
        for index, choice in sorted(received.choices.items())
    ]
    findings = find(received, logprobs_asked=logprobs_asked)
    return Report(source, received.streamed, dict(received.fields), received.completion_tokens, choices, findings)


def _tokens(choice: ReceivedChoice, pieces: dict[int, bytes]) -> list[Token]:
    tokens = [
        Token(entry.token_id if token is None else token, entry.raw.decode(errors="backslashreplace"), entry.logprob)
        if entry
        else Token(token, pieces[token].decode(errors="backslashreplace") if token in pieces else None, None)
        for token, entry in zip_longest(choice.ids, choice.entries)
    ]
    if choice.ours.spans is None:
        _infer_parts(choice, tokens)
    for span in choice.ours.spans or ():
        for token in tokens[slice(*span.tokens)]:
            token.part = span.kind
    if (stop := choice.ours.stop) and 0 <= stop.token < len(tokens):
        marked = tokens[stop.token]
        marked.eos, marked.cut = (True, None) if stop.kind == "eos" else (False, stop.byte)
    return tokens


def _infer_parts(choice: ReceivedChoice, tokens: list[Token]) -> None:
    """Other servers send no spans, so look for each text in the bytes."""
    raw, ranges, searched = choice.raw, {}, 0
    texts = {kind: text for kind, text in (("reasoning", choice.reasoning), ("content", choice.content)) if text}
    for kind, text in texts.items():
        if (start := raw.find(text.encode(), searched)) >= 0:
            searched = start + len(text.encode())
            ranges[kind] = (start, searched)
    cut = raw.find(choice.matched.encode(), searched) if isinstance(choice.matched, str) else -1
    bounds = pairwise(accumulate((len(entry.raw) for entry in choice.entries), initial=0))
    for token, entry, (start, end) in zip(tokens, choice.entries, bounds, strict=False):
        inside = next((kind for kind, (first, last) in ranges.items() if start < last and first < end), None)
        outside = "stop" if 0 <= cut <= start else "tool_call" if choice.calls and start >= searched else "markup"
        token.part = inside or (outside if ranges.keys() == texts.keys() else entry.came_with or "unknown")
        token.cut = cut - start if start <= cut < end else None
    if tokens and choice.finish_reason in ("stop", "tool_calls") and not isinstance(choice.matched, str):
        last = tokens[-1]
        by_id = last.id is not None and choice.matched is not None
        if last.id == choice.matched if by_id else last.part == "markup":
            last.part, last.eos = "stop", True
