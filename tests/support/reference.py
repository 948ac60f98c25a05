"""The contract for `<think>` and whole Hermes calls, read off the finished output with regular expressions.

It shares nothing with the library. Each byte is one character here, and a marker token's bytes are stand-ins.
"""

import re
from itertools import accumulate, groupby

OPEN, CLOSE, HIDDEN, CALL = "\ue000", "\ue001", "\ue002", "\ue003"
SPACE = r" \t\r\n\x0b\x0c"


def first_stop(data, stops):
    """(start, end, stop) of the match that ends first, by trying every end."""
    for end in range(len(data) + 1):
        for stop in sorted(stops, key=lambda stop: -len(stop.encode())):
            if data[:end].endswith(stop.encode()):
                return end - len(stop.encode()), end, stop
    return None


def label(text, opened):
    """Each byte's kind."""
    kinds = ["content"] * len(text)

    def paint(kind, span):
        kinds[slice(*span)] = [kind] * (span[1] - span[0])

    blank = f"[{SPACE}{HIDDEN}]*"
    opener, rest = rf"(?:{blank}{OPEN}{{7}}\n{{0,2}})", rf"(.*?)(?:\n{{0,2}}{CLOSE}{{8}}\n{{0,2}}|\Z)"
    opening = rf"\n{{0,2}}{opener}*" if opened else f"{opener}+"
    answer = 0
    while block := re.compile(opening + rest, re.DOTALL).match(text, answer):
        paint("markup", block.span())
        paint("reasoning", block.span(1))
        answer, opening = block.end(), f"{opener}+"
    for call in re.finditer(f"{CALL}+", text):
        before, after = text[answer : call.start()], text[call.end() :]
        lead = before if re.fullmatch(blank, before) else re.search(r"\n{0,2}\Z", before)[0]
        trail = after if re.fullmatch(blank, after) else re.match(r"\n{0,2}", after)[0]
        paint("markup", (call.start() - len(lead), call.end() + len(trail)))
        paint("tool_call", call.span())
        answer = call.end()
    return ["markup" if char == HIDDEN else kind for char, kind in zip(text, kinds, strict=True)]


def read(pieces, stand_ins, *, ends_on_eos, opened, stops, scope, include):
    """`stand_ins` has, for each token, its stand-in or None. Returns what a client should get."""
    offsets = [0, *accumulate(map(len, pieces))]
    raw = b"".join(pieces)
    limit = offsets[-2] if ends_on_eos else len(raw)
    match = first_stop(raw[:limit], stops) if scope == "all" else None
    if match:
        limit = match[1] if include else match[0]
    text = "".join(
        stand_in * len(piece) if stand_in and (end <= limit or stand_in == HIDDEN) else piece.decode("latin-1")
        for piece, stand_in, end in zip(pieces, stand_ins, offsets[1:], strict=True)
    )
    kinds = label(text[:limit], opened)
    if scope == "content":
        for in_call, run in groupby(range(limit), lambda offset: kinds[offset] == "tool_call"):
            shown = [offset for offset in run if not in_call and kinds[offset] == "content"]
            if found := first_stop(bytes(raw[offset] for offset in shown), stops):
                match = shown[found[0]], shown[found[1] - 1] + 1, found[2]
                limit = match[1] if include else match[0]
                break
    kept = next(count for count, offset in enumerate(offsets) if offset >= match[1]) if match else len(pieces)
    kinds = kinds[:limit] + ["stop"] * (offsets[kept] - limit)
    spans, start = [], 0
    for kind, run in groupby(kinds):
        spans.append((kind, start, start := start + len(list(run))))
    texts = {
        kind: "".join(raw[a:b].decode(errors="replace") for each, a, b in spans if each == kind)
        for kind in ("content", "reasoning")
    }
    begins = match and next((i, match[0] - offsets[i]) for i in range(kept) if offsets[i + 1] > match[0])
    return {"kept": kept, "spans": spans, **texts, "stop": match and (match[2], *begins)}
