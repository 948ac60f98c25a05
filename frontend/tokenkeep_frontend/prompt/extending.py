"""A prompt that extends a turn's tokens exactly.

Rendering a turn again changes its text, so the place where it ends cannot be found by position. The turn is
replaced by a sentinel instead, and the template shows what follows that.
"""

import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tokenkeep.declarations import literals

from ..core.conversation import Conversation
from ..core.messages import Message
from ..core.packed import Packed, pack
from ..errors import ApiError
from ..model.model import Model
from .reshaping.sealing import seal
from .rounds import render_ending
from .samples import SAMPLE_QUESTION, SAMPLE_TOOL


class NoEndOfTurn(ApiError):
    def __init__(self, param: str) -> None:
        problem = "cannot find where the template ends this turn, to extend its tokens"
        super().__init__(400, "invalid_request", f"{param}: {problem}", param)


class Extended(NamedTuple):
    ids: Packed
    rendered: str
    """The conversation, with stand-ins for the assistant's words."""
    lacks_turns: bool
    """Fewer turns end in the prefix than in the messages that it stands for."""


def extend(model: Model, conversation: Conversation, turn: int, prefix: Sequence[int], most: int | None) -> Extended:
    """`prefix`, the end of the assistant's message at index `turn` exactly once, and what follows that message."""
    template, vocabulary, messages = model.template, model.vocabulary, conversation.messages
    sentinel = f"turn{secrets.token_hex(12)}"
    stand_in = _stand_in(messages[turn], sentinel)
    repeated_calls = _calls_set_apart(model, messages[turn])
    if repeated_calls:
        stand_in["tool_calls"][1:] = repeated_calls

    def render(messages: list[Message], turn: int) -> str:
        earlier = [_stand_in(message, "earlier") for message in messages[:turn]]
        return template.render_for(conversation, [*earlier, seal(stand_in), *messages[turn + 1 :]])

    # Only a client's tokens are checked against the earlier messages.
    rendered = render_ending(render, messages, turn, sentinel) if conversation.past else render(messages, turn)
    before, found, after = rendered.rpartition(sentinel)
    after = _without_calls(model, conversation, after, repeated_calls)

    if not found:
        raise NoEndOfTurn(f"messages[{turn}]")
    has_calls = "tool_calls" in stand_in
    rest = _from_the_end(model, after, has_calls, most)
    end_text = vocabulary.join(rest[:1]).decode(errors="replace")
    alone = _render_sample(model, conversation, _stand_in(stand_in, sentinel)).rpartition(sentinel)[2]
    # A template with no end of its own leaves that to the next role's marker, which no other EOS can stand in for.
    own_end = _from_the_end(model, alone, has_calls, most)
    if not rest or not (own_end or after.removeprefix(alone.rstrip()).lstrip().startswith(end_text.strip())):
        if not conversation.past:  # a client can be told to do without its tokens, and a harness cannot
            raise NoEndOfTurn(f"messages[{turn}]")
        text = _after_plain_turn(model, conversation, after, alone, prefix)
        template.check_shown(messages, text, start=turn + 1)
        return Extended(pack(prefix) + pack(model.encoder.encode_more(text, most=most)), rendered, lacks_turns=False)
    template.check_shown(messages, after[after.find(end_text.strip()) :], start=turn + 1)

    length = _length_of_end(rest, own_end, vocabulary.eos)
    end, following = rest[:length], rest[length:]
    # An end of one token has stand-ins: the template's own for a final turn, and any that the format has.
    closers = {*own_end[:1], *map(vocabulary.marker_id, model.format.turn_ends)} if length == 1 else set()
    lacks_turns = False
    if not conversation.past:  # an episode's own tokens need no check
        ends_given = sum(map({end[-1], *closers, *vocabulary.eos}.__contains__, prefix[:-1]))
        ends_rendered = before.count(vocabulary.join(end[-1:]).decode(errors="replace"))
        lacks_turns = ends_given < ends_rendered - sum(len(_calls_set_apart(model, each)) for each in messages[:turn])
    # An end that a word follows also opens the next message, which no other token does.
    opens_next = vocabulary.join(following[:1])[:1].isalnum()
    has_ended = prefix[-1] in closers or (prefix[-1] in vocabulary.eos and own_end and not opens_next)
    unwritten = [] if has_ended else _unwritten(model, prefix, end)
    return Extended(pack(prefix) + pack(unwritten + following), rendered, lacks_turns)


def _from_the_end(model: Model, text: str, has_calls: bool, most: int | None) -> list[int]:
    """`text` follows a turn's last word. What closes its calls is the model's to write, and what ends it is kept."""
    ids, block = model.encoder.encode(text, most=most), model.format.block
    start = next((index for index, token in enumerate(ids) if _ends_turn(model, token, has_calls)), len(ids))
    # A block's closers may be plain text, or be built of the same tokens as a call's.
    passed = model.vocabulary.join(ids[:start])
    closers = literals((block.answer_close, block.turn_close)) if block and start < len(ids) else ()
    if places := [passed.index(closer) for closer in closers if closer in passed]:
        return model.encoder.encode_more(passed[min(places) :].decode()) + ids[start:]
    return ids[start:]


def _unwritten(model: Model, prefix: Sequence[int], end: list[int]) -> list[int]:
    """What the prefix lacks of a turn's end. By bytes, since a model may spell the words in it with other tokens."""
    vocabulary = model.vocabulary
    if prefix[-1] == end[-1]:
        return []
    whole, but_last = vocabulary.join(end), vocabulary.join(end[:-1])
    tail = vocabulary.join(prefix[-len(whole) :])
    # Text that spells the beginning of a marker's token is not that token.
    shortest = len(vocabulary.pieces[end[0]]) if end[0] in vocabulary.added else 1
    for written in range(len(but_last), shortest - 1, -1):
        if tail.endswith(whole[:written]):
            return model.encoder.encode_more(whole[written:].decode(errors="ignore"))
    return end


def _after_plain_turn(model: Model, conversation: Conversation, after: str, alone: str, prefix: Sequence[int]) -> str:
    """For a template whose turns end in plain text: `after` from that end on, but for what the model wrote of it.

    `alone` is what follows the turn's last word when no message does: a call's closers, and the end.
    """
    word = secrets.token_hex(12)
    end = _render_sample(model, conversation, {"role": "assistant", "content": word}).rpartition(word)[2]
    text = after.removeprefix(alone.removesuffix(end))
    tail = (token for token in prefix[-len(end.encode()) - 1 :] if token not in model.vocabulary.eos)
    has_end = model.vocabulary.join(tail).rstrip().endswith(end.strip().encode())
    return text.removeprefix(end.rstrip()) if has_end else text


def _ends_turn(model: Model, token: int, has_calls: bool) -> bool:
    vocabulary, series = model.vocabulary, model.format.series
    calls = series.calls if series else model.format.calls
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
    """Some templates close the text with markers, and then the turn with an EOS."""
    length = next((index + 1 for index, token in enumerate(own_end) if token in eos), 1)
    return length if rest[:length] == own_end[:length] else 1


def _stand_in(message: Message, text: str) -> Message:
    """An assistant's message of the same shape, which renders whatever the model really wrote."""
    if message["role"] != "assistant":
        return message
    if "tool_calls" not in message:
        return {"role": "assistant", "content": text}
    calls = [{**call, "function": {**call["function"], "arguments": {"text": text}}} for call in message["tool_calls"]]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _calls_set_apart(model: Model, message: Message) -> list[dict[str, Any]]:
    """Those that the model wrote in this turn, and that are rendered as later turns."""
    needs = model.template.needs
    return message.get("tool_calls", [])[1:] if needs.shows_calls and not needs.shows_several_calls else []


def _without_calls(model: Model, conversation: Conversation, text: str, calls: list[dict[str, Any]]) -> str:
    """`text` without the turns of these calls, which the prefix has already. Their results stay."""
    if not calls:
        return text
    question = _render_sample(model, conversation)
    kept, position = [], 0
    for call in calls:
        alone = _render_sample(model, conversation, {"role": "assistant", "content": "", "tool_calls": [call]})
        turn = alone.removeprefix(question)
        if (start := text.find(turn, position)) >= 0:
            kept.append(text[position:start])
            position = start + len(turn)
    return "".join(kept) + text[position:]


def _render_sample(model: Model, conversation: Conversation, *turns: Message) -> str:
    """A short question stands in for the conversation, which may be long."""
    tools = [SAMPLE_TOOL] if conversation.tools else []
    return model.template.render([SAMPLE_QUESTION, *turns], tools, conversation.variables, add_generation_prompt=False)
