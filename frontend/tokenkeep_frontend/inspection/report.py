"""What inspection shows, in a form that the terminal, the page and `--json` share."""

from itertools import accumulate, pairwise, zip_longest

from msgspec import Struct

from .findings import Finding, find
from .markup import SPECIAL, without_markup
from .received import Received, ReceivedChoice, ScoredToken


class Alternative(Struct):
    id: int | None
    text: str | None
    logprob: float | None


class Token(Struct):
    id: int | None
    text: str | None
    logprob: float | None
    part: str = "unknown"
    eos: bool = False
    cut: int | None = None
    """The byte of this token at which a stop string or stop token begins."""
    alternatives: list[Alternative] = []


class PromptReport(Struct):
    choices: list[int]
    ids: list[int]
    text: str | None
    echo: list[Token]
    """Its tokens with their logprobs, where Completions repeats them."""


class ChoiceReport(Struct):
    index: int
    finish_reason: str | None
    reasoning: str
    content: str
    tool_calls: list[dict[str, str]]
    warnings: list[dict[str, str]]
    logprobs_after_finish: int
    tokens: list[Token]


class ReplyReport(Struct):
    source: str
    streamed: bool
    fields: dict[str, int]
    """In how many chunks each field had a value."""
    completion_tokens: int | None
    choices: list[ChoiceReport]
    findings: list[Finding]
    prompts: list[PromptReport]
    sample_id: str | None
    """Set only for a row. Each choice is then a trained turn, and its prompt is what was given before that turn."""
    role: str | None


def report_on(received: Received, source: str) -> ReplyReport:
    findings = find(received)
    lossy = {finding.choice for finding in findings if finding.code.endswith("_dropped")}
    choices = [
        ChoiceReport(
            index,
            choice.finish_reason,
            choice.reasoning,
            choice.content,
            list(choice.calls.values()),
            choice.ours.warnings,
            choice.late_logprobs,
            _tokens(choice, is_lossy=index in lossy),
        )
        for index, choice in sorted(received.choices.items())
    ]
    return ReplyReport(
        source,
        received.streamed,
        dict(received.fields),
        received.completion_tokens,
        choices,
        findings,
        _prompts(received),
        received.sample_id,
        received.role,
    )


def _prompts(received: Received) -> list[PromptReport]:
    prompts: list[PromptReport] = []
    for index, choice in sorted(received.choices.items()):
        ids = choice.prompt_ids if len(choice.prompt_ids) == len(choice.echo) else []
        echo = [_token(token, None, entry, part="prompt") for token, entry in zip_longest(ids, choice.echo)]
        prompt = PromptReport([index], choice.prompt_ids, choice.prompt_text or None, echo)
        # Choices share a prompt, but a row's turns do not.
        if received.sample_id is None and prompts and (prompts[-1].ids, prompts[-1].echo) == (prompt.ids, echo):
            prompts[-1].choices.append(index)
        elif prompt.ids or echo:
            prompts.append(prompt)
    return prompts


def _token(token: int | None, piece: bytes | None, entry: ScoredToken | None, part: str = "unknown") -> Token:
    if entry is None:
        return Token(token, None if piece is None else _decoded(piece), None)
    others = [Alternative(other.token_id, _text(other), other.logprob) for other in entry.alternatives]
    text = _decoded(piece) if piece and not entry.has_bytes else _text(entry)
    return Token(entry.token_id if token is None else token, text, entry.logprob, part, alternatives=others)


def _text(entry: ScoredToken) -> str | None:
    return _decoded(entry.raw) if entry.raw or entry.has_bytes else None


def _decoded(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _tokens(choice: ReceivedChoice, *, is_lossy: bool) -> list[Token]:
    tokens = [_token(*row) for row in zip_longest(choice.ids, choice.looked_up, choice.entries)]
    if choice.ours.spans is None and choice.has_message and any(choice.pieces):
        _infer_parts(choice, tokens)
        for token in tokens if is_lossy else ():
            if token.part == "markup" and without_markup(token.text or "").strip():
                token.part = "unknown"  # it may be what was dropped
    resumed = choice.ours.resumed_tokens  # spans count these tokens, but the reply does not have them
    for span in choice.ours.spans or ():
        start, end = (max(0, position - resumed) for position in span.tokens)
        for token in tokens[start:end]:
            token.part = span.kind
    if (stop := choice.ours.stop) and 0 <= stop.token - resumed < len(tokens):
        marked = tokens[stop.token - resumed]
        marked.eos, marked.cut = (True, None) if stop.kind == "eos" else (False, stop.byte)
    return tokens


def _infer_parts(choice: ReceivedChoice, tokens: list[Token]) -> None:
    """Other servers send no spans, so look for each text in the bytes."""
    raw, ranges, searched = b"".join(choice.pieces), {}, 0
    echo = b"".join(entry.raw for entry in choice.echo)
    content = choice.content.removeprefix(echo.decode(errors="replace"))
    texts = {kind: text for kind, text in (("reasoning", choice.reasoning), ("content", content)) if text}
    for kind, text in texts.items():
        if (start := raw.find(text.encode(), searched)) >= 0:
            searched = start + len(text.encode())
            ranges[kind] = (start, searched)
    cut = raw.find(choice.matched.encode(), searched) if isinstance(choice.matched, str) else -1
    bounds = pairwise(accumulate(map(len, choice.pieces), initial=0))
    came_with = {position: entry.came_with for position, entry in enumerate(choice.entries)}
    for position, (token, (start, end)) in enumerate(zip(tokens, bounds, strict=False)):
        inside = next((kind for kind, (first, last) in ranges.items() if start < last and first < end), None)
        if inside:
            token.part = inside
        elif ranges.keys() != texts.keys():
            token.part = came_with.get(position) or "unknown"
        elif 0 <= cut <= start:
            token.part = "stop"
        else:
            token.part = "tool_call" if choice.calls and start >= searched else "markup"
        token.cut = cut - start if start <= cut < end else None
    if tokens and choice.finish_reason in ("stop", "tool_calls") and not isinstance(choice.matched, str):
        last = tokens[-1]
        by_id = last.id is not None and choice.matched is not None
        if last.id == choice.matched if by_id else last.part == "markup" or SPECIAL.fullmatch(last.text or ""):
            last.part, last.eos = "stop", True
