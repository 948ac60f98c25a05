"""A prompt that extends a turn's tokens exactly.

Rendering a turn again changes its text, so the place where it ends cannot be found by position. The turn is
replaced by a sentinel instead, and the template shows what follows that.
"""

import json
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tokenkeep.declarations import literals

from ..core.conversation import Conversation, Prefix
from ..core.messages import Assistant, Message, ToolCall, ToolResult, calls_of
from ..core.packed import Packed, pack
from ..errors import ApiError
from .closing import close_of_reasoning, unwritten
from .rounds import MANY_ROUNDS, rounds_in, without
from .template import Template

_SENTINEL = f"turn{secrets.token_hex(12)}"
_NO_END = "cannot find where the template ends this turn, to extend its tokens"


class Unextendable(ApiError):
    """The prefix cannot be extended. A client gets this as a 400, and an episode starts a branch."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(400, "invalid_request", f"{param}: {problem}", param)


class Extended(NamedTuple):
    ids: Packed
    rendered: str
    """The conversation, with stand-ins for the assistant's words."""
    lacks_turns: bool = False
    """Whether a client's prefix has fewer turn ends than the messages that it stands for."""


def extend(template: Template, conversation: Conversation, prefix: Prefix, most: int | None) -> Extended:
    """The prefix, the end of its last message exactly once, and what follows that message."""
    assert prefix.message is not None
    vocabulary, messages, turn = template.encoder.vocabulary, conversation.messages, prefix.message
    stand_in, repeated_calls = _stand_in(messages[turn], _SENTINEL), _calls_set_apart(template, messages[turn])
    has_calls, last = bool(stand_in.calls), prefix.ids[-1]
    ending = replace(stand_in, ends_prefix=True)
    if repeated_calls:
        ending = replace(ending, calls=(stand_in.calls[0], *repeated_calls))
    rendered = _render_around(template, conversation, prefix, ending)
    before, found, after = rendered.rpartition(_SENTINEL)
    if not found:
        raise Unextendable(ending.where, _NO_END)
    after = _without_calls(template, conversation, after, repeated_calls)
    rest = _from_the_end(template, after, has_calls, most)
    end_text = vocabulary.join(rest[:1]).decode(errors="replace")
    alone = template.render_sample(conversation, stand_in).rpartition(_SENTINEL)[2]
    # Some templates write no end marker, and let the next role's marker end the turn. No EOS can replace that marker.
    own_end = _from_the_end(template, alone, has_calls, most)
    comes_next = after.removeprefix(alone.rstrip()).lstrip().startswith(end_text.strip())
    if not rest or not (own_end or comes_next or (has_calls and _follows_calls(template, after, end_text))):
        if prefix.from_client:  # a client can be told to do without its tokens, and a harness cannot
            raise Unextendable(ending.where, _NO_END)
        text = _after_plain_turn(template, conversation, after, alone, prefix.ids)
        template.check_shown(messages[turn:], text, start=1)
        closing = close_of_reasoning(template, conversation, prefix, end=[])
        return Extended(pack(prefix.ids) + pack(closing + template.encoder.encode_more(text, most=most)), rendered)
    template.check_shown(messages[turn:], after[after.find(end_text.strip()) :], start=1)

    length = _length_of_end(rest, own_end, vocabulary.eos)
    end, following = rest[:length], rest[length:]
    # If the end is one token, the model may have used another: the template's end for a final turn, or one of the
    # format's turn ends.
    closers = {*own_end[:1], *map(vocabulary.marker_id, template.format.turn_ends)} if length == 1 else set()
    lacks_turns = False
    if prefix.from_client:
        ends_given = sum(map({end[-1], *closers, *vocabulary.eos}.__contains__, prefix.ids[:-1]))
        ends_rendered = before.count(vocabulary.join(end[-1:]).decode(errors="replace"))
        ends_added = sum(len(_calls_set_apart(template, each)) for each in messages[:turn])
        lacks_turns = ends_given < ends_rendered - ends_added
    # If a word follows the end token, that token also opens the next message, so another EOS cannot replace it.
    opens_next = vocabulary.join(following[:1])[:1].isalnum()
    has_ended = last in closers or (last in vocabulary.eos and own_end and not opens_next)
    if not has_ended and last != end[-1]:
        closing = close_of_reasoning(template, conversation, prefix, end)
        following = (closing + end if closing else unwritten(template, prefix.ids, end)) + following
    return Extended(pack(prefix.ids) + pack(following), rendered, lacks_turns)


def _render_around(template: Template, conversation: Conversation, prefix: Prefix, ending: Message) -> str:
    """Render the conversation with `ending` in place of the prefix's last message.

    Only a client's tokens are checked against the earlier messages. For our own tokens, the earlier rounds are left out
    to save time, unless they change what follows, as they do where calls are numbered.
    """
    assert prefix.message is not None
    earlier, later = conversation.messages[: prefix.message], conversation.messages[prefix.message + 1 :]

    def render(earlier: Sequence[Message]) -> str:
        stand_ins = [_stand_in(each, "earlier") if isinstance(each, Assistant) else each for each in earlier]
        return template.render(replace(conversation, messages=(*stand_ins, ending, *later)))

    rounds = [] if prefix.from_client else rounds_in(earlier)
    own_ids = {call.id for message in (ending, *later) for call in calls_of(message)} - {""}
    stands_alone = all(message.call_id in own_ids for message in later if isinstance(message, ToolResult))
    if len(rounds) >= MANY_ROUNDS and stands_alone:
        with suppress(ApiError):  # the whole conversation may be taken all the same
            with_none, with_one = render(without(rounds, earlier)), render(without(rounds[:-1], earlier))
            if with_none.rpartition(_SENTINEL)[1:] == with_one.rpartition(_SENTINEL)[1:]:
                return with_one
    return render(earlier)


def _from_the_end(template: Template, text: str, has_calls: bool, most: int | None) -> list[int]:
    """Encode `text`, which follows a turn's last word, from the turn's end on. The model writes its calls' closers."""
    ids, block = template.encoder.encode(text, most=most), template.format.block
    start = next((index for index, token in enumerate(ids) if _ends_turn(template, token, has_calls)), len(ids))
    # A block's closers may be plain text, or be built of the same tokens as a call's.
    passed = template.encoder.vocabulary.join(ids[:start])
    closers = literals((block.answer_close, block.turn_close)) if block and start < len(ids) else ()
    if places := [passed.index(closer) for closer in closers if closer in passed]:
        return template.encoder.encode_more(passed[min(places) :].decode()) + ids[start:]
    return ids[start:]


def _follows_calls(template: Template, after: str, end: str) -> bool:
    """Whether `end` directly follows the calls' closer.

    Some templates write calls differently once a message follows.
    """
    calls = template.format.calls
    closer = literals(calls.section_close or calls.tail)[-1:] if calls else ()
    return after.partition(end)[0].rstrip().encode().endswith(closer)


def _after_plain_turn(
    template: Template, conversation: Conversation, after: str, alone: str, prefix: Sequence[int]
) -> str:
    """For a template whose turns end in plain text: `after` from that end on, less what the model already wrote.

    `alone` is what follows the turn's last word when no message does: a call's closers, and the end.
    """
    word = secrets.token_hex(12)
    end = template.render_sample(conversation, Assistant(text=word)).rpartition(word)[2]
    text = after.removeprefix(alone.removesuffix(end))
    tail = (token for token in prefix[-len(end.encode()) - 1 :] if token not in template.encoder.vocabulary.eos)
    has_end = template.encoder.vocabulary.join(tail).rstrip().endswith(end.strip().encode())
    return text.removeprefix(end.rstrip()) if has_end else text


def _ends_turn(template: Template, token: int, has_calls: bool) -> bool:
    vocabulary, series = template.encoder.vocabulary, template.format.series
    calls = series.calls if series else template.format.calls
    piece = vocabulary.pieces[token].strip()
    if token in vocabulary.eos:
        return True
    if token not in vocabulary.added or not piece:
        return False
    if not has_calls or (series and not calls):
        return True
    # In an unknown format, any other token may be part of the call.
    return calls is not None and not any(piece in marker for marker in calls.markers)


def _length_of_end(rest: list[int], own_end: list[int], eos: Collection[int]) -> int:
    """How many tokens the turn's end has. Some templates close the text with markers, and then the turn with an EOS."""
    length = next((index + 1 for index, token in enumerate(own_end) if token in eos), 1)
    return length if rest[:length] == own_end[:length] else 1


def _stand_in(message: Message, text: str) -> Assistant:
    """An assistant's message of the same shape, which renders whatever the model really wrote."""
    calls = tuple(replace(call, arguments=json.dumps({"text": text})) for call in calls_of(message))
    return Assistant(text="" if calls else text, calls=calls, where=message.where)


def _calls_set_apart(template: Template, message: Message) -> tuple[ToolCall, ...]:
    """The calls after the first, if the template shows one call per turn and so renders them as later turns."""
    return calls_of(message)[1:] if template.needs.shows_calls and not template.needs.shows_several_calls else ()


def _without_calls(template: Template, conversation: Conversation, text: str, calls: Sequence[ToolCall]) -> str:
    """`text` without the turns of these calls, which the prefix has already. Their results stay."""
    if not calls:
        return text
    question = template.render_sample(conversation)
    kept, position = [], 0
    for call in calls:
        turn = template.render_sample(conversation, Assistant(calls=(call,))).removeprefix(question)
        start = text.find(turn, position)
        if start >= 0:
            kept.append(text[position:start])
            position = start + len(turn)
    return "".join(kept) + text[position:]
