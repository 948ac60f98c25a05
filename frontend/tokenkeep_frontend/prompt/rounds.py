"""An agent's earlier rounds of calls and results, which most templates do not need to render its latest results."""

from collections.abc import Callable
from contextlib import suppress

from ..core.messages import Message
from ..errors import ApiError

_MANY_ROUNDS = 8


def render_ending(render: Callable[[list[Message], int], str], messages: list[Message], turn: int, word: str) -> str:
    """Text that ends as `render(messages, turn)` does, from the last `word` on, which the message at `turn` has.

    The earlier rounds are left out, unless one of them makes a difference, as it does where calls are numbered.
    """
    rounds = _rounds(messages[: turn + 1])
    if len(rounds) >= _MANY_ROUNDS and _stands_alone(messages[turn:]):
        with suppress(ApiError):  # it would name the wrong message
            with_none, with_one = (render(*_without(each, messages, turn)) for each in (rounds, rounds[:-1]))
            if with_none.rpartition(word)[1:] == with_one.rpartition(word)[1:]:
                return with_one
    return render(messages, turn)


def _rounds(messages: list[Message]) -> list[range]:
    """Each is a message with calls and then results, after which the assistant goes on. So no question is in one."""
    rounds, start = [], None
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if start is not None and index > start + 1:
                rounds.append(range(start, index))
            follows_turn = index > 0 and messages[index - 1]["role"] == "assistant"
            start = index if "tool_calls" in message and not follows_turn else None
        elif message["role"] != "tool":
            start = None
    return rounds


def _stands_alone(messages: list[Message]) -> bool:
    """Whether every result among them names one of their own calls."""
    calls = {call.get("id") for message in messages for call in message.get("tool_calls", ())}
    return all(message.get("tool_call_id", "") in calls for message in messages if message["role"] == "tool")


def _without(rounds: list[range], messages: list[Message], turn: int) -> tuple[list[Message], int]:
    dropped = set().union(*rounds)
    return [message for index, message in enumerate(messages) if index not in dropped], turn - len(dropped)
