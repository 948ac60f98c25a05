"""A prompt that extends the last turn's tokens exactly.

Rendering a turn again changes its text, so the place where it ends cannot be found by position. The turn is
replaced by a sentinel instead, and the template shows what follows that.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from tokenkeep.formats import Format

from ..errors import bad_request
from .encoding import Encoder
from .messages import Message

Render = Callable[[list[Message], bool], str]
"""Renders messages, with or without the generation prompt."""


class Extended(NamedTuple):
    ids: list[int]
    rendered: str
    """The conversation, with stand-ins for the assistant's words."""
    lacks_turns: bool
    """Fewer turns end in the prefix than in the messages that it stands for."""


def extend(
    prefix: list[int],
    messages: list[Message],
    turn: int,
    render: Render,
    encoder: Encoder,
    format: Format,
    most: int | None,
) -> Extended:
    """`prefix`, the end of the assistant's message at index `turn` exactly once, and what follows that message."""
    vocabulary, calls = encoder.vocabulary, format.calls
    sentinel = f"turn{secrets.token_hex(12)}"
    earlier = [_stand_in(message, "earlier") for message in messages[:turn]]
    marked = [*earlier, _stand_in(messages[turn], sentinel), *messages[turn + 1 :]]
    has_calls = "tool_calls" in messages[turn]

    def ends_turn(token: int) -> bool:
        piece = vocabulary.pieces[token].strip()
        if token in vocabulary.eos:
            return True
        if token not in vocabulary.added or not piece:
            return False
        if not has_calls or format.harmony:
            return True
        # In an unknown format, any other token may be part of the call.
        return calls is not None and not any(piece in marker for marker in calls.markers)

    def from_the_end(text: str) -> list[int]:
        ids = encoder.encode(text.rpartition(sentinel)[2], most=most) if sentinel in text else []
        return ids[next((index for index, token in enumerate(ids) if ends_turn(token)), len(ids)) :]

    rendered = render(marked, True)
    rest = from_the_end(rendered)
    if not rest:
        raise bad_request(f"messages[{turn}]", "cannot find where the template ends this turn, to extend its tokens")
    # A template with no end of its own leaves that to the next role's marker, which no other EOS can stand in for.
    own_end = from_the_end(render(marked[: turn + 1], False))[:1]
    ends = {rest[0], *own_end, *(vocabulary.eos if own_end else ())}
    ends.update(filter(None, map(vocabulary.marker_id, format.turn_ends)))
    ends_rendered = rendered.rpartition(sentinel)[0].count(vocabulary.pieces[rest[0]].decode(errors="replace"))
    ends_given = sum(map((ends | vocabulary.eos).__contains__, prefix[:-1]))
    if prefix[-1] in ends:
        rest = rest[1:]
    return Extended(prefix + rest, rendered, lacks_turns=ends_given < ends_rendered)


def _stand_in(message: Message, text: str) -> Message:
    """An assistant's message of the same shape, which renders whatever the model really wrote."""
    if message["role"] != "assistant":
        return message
    if "tool_calls" not in message:
        return {"role": "assistant", "content": text}
    calls = [{**call, "function": {**call["function"], "arguments": {"text": text}}} for call in message["tool_calls"]]
    return {"role": "assistant", "content": "", "tool_calls": calls}
