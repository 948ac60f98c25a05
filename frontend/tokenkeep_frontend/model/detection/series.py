"""Learning a turn that is a series of messages, from what stands between its reasoning and its answer."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, takewhile

from msgspec.structs import replace

from tokenkeep.declarations import Layout, Series

from .calls import learn_calls
from .phrases import Phrases, between
from .turns import ANSWER, THOUGHT, Turns, WrittenTurn, has_sample_words

_RECIPIENT = re.compile(r"(\w+[=:])([\w.]*)\Z")


def learn_series(turns: Turns, *, short_ids: bool) -> Iterator[Series]:
    """Yields candidate formats for the caller to test. The last candidate reads no calls."""
    answer = next((turn for turn in turns.answers if turn.reasoning), None)
    series = _of_answer(answer, turns.phrases) if answer else None
    if not series:
        return
    ends = dict.fromkeys(turn.eos for turn in turns.all if turn.eos not in ("", series.end))
    # An EOS after a message's end is no part of the message.
    if not any(turn.output.rstrip().endswith(series.end) for turn in turns.answers):
        series = replace(series, turn_ends=tuple(ends))
    if turns.plain_calls:
        for guess in _with_calls(series, turns.plain_calls[0], turns.phrases, short_ids=short_ids):
            if not has_sample_words(guess):
                yield _with_header_markers(guess, turns.phrases)
    yield _with_header_markers(series, turns.phrases)


def _of_answer(turn: WrittenTurn, phrases: Phrases) -> Series | None:
    """Learn a series if the reasoning is followed by an end token, and by the start token that also preceded it."""
    before = (turn.prompt + turn.output).partition(THOUGHT)[0]
    joint = between(turn.output, THOUGHT, ANSWER).lstrip()
    tokens = [atom for atom in phrases.atoms(joint) if atom.strip()][:2]
    if len(tokens) < 2 or not all(map(phrases.is_token, tokens)) or tokens[1] not in before:
        return None
    end, start = tokens
    gap, _, of_answer = joint.removeprefix(end).partition(start)
    of_thought = before.rpartition(start)[2]
    role = "".join(takewhile(str.isalnum, phrases.atoms(of_answer)))
    if role not in phrases.atoms(of_thought)[:1]:
        role = ""
    reasoning, answer = (_header(each.removeprefix(role), phrases) for each in (of_thought, of_answer))
    with suppress(ValueError):  # no declaration has this shape
        return Series(start=start, role=role, reasoning=reasoning, answer=answer, end=end, between=gap)
    return None


def _with_calls(series: Series, turn: WrittenTurn, phrases: Phrases, *, short_ids: bool) -> Iterator[Series]:
    messages = _messages_of_calls(series, turn)
    if not messages:
        return
    text, first = messages[0], turn.calls[0]
    before, _, after = text.partition(first.name)
    if recipient := _RECIPIENT.search(before):
        header, opener, body = after.partition(series.answer[-1])
        others = re.findall(rf"{recipient[1]}(\w+)", " ".join((*series.reasoning, *series.answer)))
        addressed = replace(
            series,
            before_name=_header(before, phrases),
            after_name=_header(header + opener, phrases),
            recipient=recipient[1],
            namespace=recipient[2],
            not_tools=tuple(others),
        )
        if opener:
            yield addressed
            for calls in learn_calls(body.strip(), [first], phrases, short_ids=short_ids):
                yield replace(addressed, calls=calls)
    if not before.strip():
        for calls in learn_calls(after.strip(), [first], phrases, short_ids=short_ids):
            yield replace(series, calls=calls)
    grouped = len(messages) < len(turn.calls)
    for calls in learn_calls(text.strip(), turn.calls if grouped else [first], phrases, short_ids=short_ids):
        yield replace(series, calls=calls, unnamed=True, grouped=grouped)


def _messages_of_calls(series: Series, turn: WrittenTurn) -> list[str]:
    """The text of each message that holds a call, from after its role up to its end marker."""
    closer = re.compile("|".join(map(re.escape, (series.end, *series.turn_ends))))
    messages = (turn.prompt + turn.output).split(series.start + series.role)
    return [closer.split(each)[0] for each in messages if any(call.name in each for call in turn.calls)]


def _header(text: str, phrases: Phrases) -> Layout:
    """Split a header into tokens and other text. The last literal opens the body, and keeps trailing white space."""
    atoms = phrases.atoms(text.rstrip())
    layout: list[str] = []
    for is_token, group in groupby(atoms, phrases.is_token):
        parts = list(group)
        layout += parts if is_token else filter(None, re.split(r"(\s+)", "".join(parts)))
    if layout:
        layout[-1] += text[len(text.rstrip()) :]
    return tuple(layout)


def _with_header_markers(series: Series, phrases: Phrases) -> Series:
    firsts = [*series.reasoning[:1], *series.answer[:1]]
    if series.calls and not series.recipient:
        firsts.append(series.calls.opener.decode())
    return replace(series, header_markers=tuple(filter(phrases.is_token, dict.fromkeys(firsts))))
