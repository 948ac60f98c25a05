"""What a harness sent, against what was stored: the cause of a branch, or a reply that came back changed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from ...core.conversation import NO_TOOLS
from ...episodes.digests import digest_of_tools
from ..words import plural
from .changes import changes
from .comparing import Comparison
from .diffs import Line, Side, diff, note, one_sided, worth_reading
from .messages import Message, as_json, comparable
from .turns import Turn

_NO_TOOLS = digest_of_tools(NO_TOOLS)
_TOOL_NAME = re.compile(r'"name": ?"([\w.:-]+)", ?"(?:description|parameters)"')
_MOST_NAMES = 12
_MOST_MESSAGES = 3  # shown of the messages that only one side has
_LOOKAHEAD = 200  # stored messages that a request may have left out, and still be lined up with the rest


@dataclass
class Difference:
    stored: Turn
    sent: Turn
    summary: str
    lines: list[Line]

    @property
    def is_cut(self) -> bool:
        """Whether a change is left out, or a part of one."""
        return any(piece.kind == "cut" for line in self.lines for piece in line.pieces)


def cause_of_branch(comparison: Comparison, *, whole: bool) -> Difference:
    stored, sent = comparison.stored, comparison.sent
    assert sent.branch
    # A request that repeats a branch has that branch's reason. The first of them has explained it.
    is_repeat = sent.position.cause and stored.given == sent.given
    if sent.branch.reason == "resampled" or is_repeat:
        summary, lines = _another_reply(stored, sent, whole=whole)
    elif sent.branch.reason == "tools_changed":
        summary, lines = _other_tools(stored, sent, whole=whole)
    elif sent.position.cause:
        summary, lines = _rendered_otherwise(comparison, whole=whole)
    elif sent.branch.message < sent.position.first:
        summary = f"Message {sent.branch.message}, a reply, came back in another form than before."
        lines = diff(_reply_before(stored), _reply_before(sent), whole=whole)
    else:
        summary, lines = _other_messages(comparison, sent.branch.message, whole=whole)
    if sent.position.agent and sent.position.agent != stored.position.agent:
        summary = f"Another agent sent this request. {summary}"
    return Difference(stored, sent, summary, lines)


def changed_reply(turn: Turn, *, whole: bool) -> Difference | None:
    """Its parent's reply, if that came back changed in a way that is no branch."""
    if not (turn.parent and turn.position.spelling):
        return None
    what = "call" if turn.parent.reply.tool_calls else "reply"
    summary = f"The harness rewrote the {what} of turn {turn.parent.number}. The model still sees what it wrote."
    (written,) = comparable([turn.parent.reply])
    return Difference(turn.parent, turn, summary, diff(written.text, _reply_before(turn), whole=whole))


def _reply_before(turn: Turn) -> str:
    """Its parent's reply, as its request had it."""
    assert turn.parent
    (reply,) = comparable(turn.request.messages[: turn.first_added] or [turn.parent.reply])
    return reply.text


def _another_reply(stored: Turn, sent: Turn, *, whole: bool) -> tuple[str, list[Line]]:
    if stored.given != sent.given:
        summary = "The harness sent the same messages again, but the prompts differ."
        return summary, diff(stored.given, sent.given, whole=whole)
    summary = "The harness sent the same request again."
    if sent.request is stored.request:
        summary = "One request asked for several choices."
    outcome = "are the same" if stored.sampled == sent.sampled else "differ"
    return f"{summary} The replies {outcome}.", diff(stored.sampled, sent.sampled, whole=whole)


def _other_tools(stored: Turn, sent: Turn, *, whole: bool) -> tuple[str, list[Line]]:
    """A store has only a digest of the tools, so their names and their text are taken from the two prompts."""
    if sent.position.tools == _NO_TOOLS:
        return "The request offers no tools, and the stored one did.", []
    summary = "The request offers other tools."
    if stored.position.tools == _NO_TOOLS:
        summary = "The request offers tools, and the stored one did not."
    if sent.given.startswith(stored.given):
        return f"{summary} The prompt does not show the difference.", []
    before, now = set(_TOOL_NAME.findall(stored.given)), set(_TOOL_NAME.findall(sent.given))
    summary += _names("No longer in the prompt", before - now) + _names("New in the prompt", now - before)
    return summary, diff(stored.given, sent.given, whole=whole)


def _names(label: str, names: set[str]) -> str:
    if not names:
        return ""
    listed = ", ".join(sorted(names)[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        listed += f" and {len(names) - _MOST_NAMES} more"
    return f" {label}: {listed}."


def _rendered_otherwise(comparison: Comparison, *, whole: bool) -> tuple[str, list[Line]]:
    """The messages repeat a stored turn, but the prompt could not go on from that turn's tokens."""
    sent = comparison.sent
    assert sent.branch
    index = sent.branch.message
    before, now = as_json(comparison.stored.request.origin.variables), as_json(sent.request.origin.variables)
    if sent.branch.reason == "reasoning_dropped":
        summary = f"The chat template drops the reasoning of message {index}, and keep_reasoning is false."
    elif index == 0 and before != now:
        return "The chat template's variables differ, and that changes earlier turns.", diff(before, now, whole=whole)
    else:
        summary = (
            f"The messages are the same, but the prompt cannot go on from the tokens of message {index}: the chat"
            " template leaves that reply out, or the request has images and the model once sampled their pad token."
        )
    return summary, _diff_of_prompt(comparison, whole=whole)


def _diff_of_prompt(comparison: Comparison, *, whole: bool) -> list[Line]:
    stored_text = "".join(text for _, text in stored_texts(comparison))
    return diff(stored_text, comparison.sent.given, whole=whole)


def stored_texts(comparison: Comparison) -> list[tuple[Turn, str]]:
    """The prompts and replies of the stored turns in order, as far as they are worth comparing with the new prompt."""
    texts, room = [], worth_reading(comparison.sent.given)
    for turn in comparison.stored_turns():
        for text in turn.given, turn.sampled:
            texts.append((turn, text[:room]))
            room -= len(texts[-1][1])
        if not room:
            break
    return texts


def _other_messages(comparison: Comparison, index: int, *, whole: bool) -> tuple[str, list[Line]]:
    """Only the first change, at message `index`, since that one made the branch."""
    sent = list(comparable(comparison.sent_messages()))
    stored = list(islice(comparable(comparison.stored_messages()), len(sent) + _LOOKAHEAD))
    if not sent and comparison.differs_at > len(comparison.stored.request.messages):
        summary = (
            f"The request asks for the rest of message {index - 1}, a reply. That continues a turn only if the token"
            " limit cut its answer, and it comes back unchanged."
        )
        return summary, _diff_of_prompt(comparison, whole=whole)
    if not sent:
        return f"The request ends before message {index}.", _listed("stored", stored[:1], whole=whole)
    change = next(changes(stored, sent), None)
    if change is None:
        return f"Message {index} differs in a way that its text does not show.", []
    old, new = stored[change.old.start : change.old.stop], sent[change.new.start : change.new.stop]
    first = (old or new)[0]
    if not (old and new) and stored.count(first) == sent.count(first) == 1:
        lines = _listed("stored", stored[:1], whole=whole) + _listed("sent", sent[:1], whole=whole)
        return f"The messages come in another order, from message {index} on.", lines
    if not new:
        return f"The harness left out {_span(old, index)}.", _listed("stored", old, whole=whole)
    if not old:
        return f"The harness put in {_span(new, index)}.", _listed("sent", new, whole=whole)
    summary, lines = _replaced(old[0], new[0], index, whole=whole)
    if len(old) > len(new) + 1:  # a stored conversation ends with a reply, which a request lacks
        summary += " Later messages are gone too, as when a history is compacted."
    return summary, lines


def _replaced(old: Message, new: Message, index: int, *, whole: bool) -> tuple[str, list[Line]]:
    if old.role != new.role:
        lines = _listed("stored", [old], whole=whole) + _listed("sent", [new], whole=whole)
        return f"Message {index} was {old.kind}, and is now {new.kind}.", lines
    if old.text != new.text:
        return f"Message {index}, {new.kind}, has changed.", diff(old.text, new.text, whole=whole)
    if old.name != new.name:
        return f"Message {index}, {new.kind}, has another name.", diff(old.name or "", new.name or "", whole=whole)
    return f"Message {index}, {new.kind}, answers another call.", diff(old.call_id, new.call_id, whole=whole)


def _span(messages: list[Message], index: int) -> str:
    if len(messages) == 1:
        return f"message {index}, {messages[0].kind}"
    return f"messages {index} to {index + len(messages) - 1}"


def _listed(side: Side, messages: list[Message], *, whole: bool) -> list[Line]:
    shown: Iterable[Message] = messages if whole else messages[:_MOST_MESSAGES]
    lines = [line for each in shown for line in one_sided(side, f"{each.role}: {each.text}", whole=whole)]
    if not whole and len(messages) > _MOST_MESSAGES:
        lines.append(note(plural(len(messages) - _MOST_MESSAGES, "more message")))
    return lines
