"""A round is an assistant's turn with calls, and their results. Most templates render one without the earlier ones."""

from collections.abc import Sequence

from ..core.messages import Assistant, Message, ToolResult

MANY_ROUNDS = 8
"""With fewer rounds than this, leaving some out is not worth the cost."""


def rounds_in(messages: Sequence[Message]) -> list[range]:
    """The rounds that can be left out: each result names one of the round's calls, and a turn or nothing follows."""
    rounds = []
    start: int | None = None
    call_ids: set[str] = set()
    for index, message in enumerate(messages):
        if isinstance(message, Assistant):
            follows_turn = index > 0 and isinstance(messages[index - 1], Assistant)
            if start is not None and not follows_turn:
                rounds.append(range(start, index))
            start = index if message.calls and not follows_turn else None
            call_ids = {call.id for call in message.calls}
        elif not (isinstance(message, ToolResult) and message.call_id and message.call_id in call_ids):
            start = None
    if start is not None and start + 1 < len(messages):
        rounds.append(range(start, len(messages)))
    return rounds


def without(rounds: list[range], messages: Sequence[Message]) -> tuple[Message, ...]:
    kept: list[Message] = []
    position = 0
    for each in rounds:
        kept += messages[position : each.start]
        position = each.stop
    return (*kept, *messages[position:])
