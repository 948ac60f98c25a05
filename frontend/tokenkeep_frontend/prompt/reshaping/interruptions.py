"""Messages between a turn's calls and their results, for a template that needs the results at once."""

from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from ...core.messages import Assistant, Message, System, ToolResult, User, calls_of, join_texts


def results_at_once(messages: Sequence[Message]) -> list[Message]:
    """Put results directly after their calls. Instructions move before the turn, and user messages after the results.

    Nothing can be inserted into a prefix's tokens, so with a prefix the instructions open the first result instead.
    """
    has_prefix = any(isinstance(message, Assistant) and message.ends_prefix for message in messages)
    history: list[Message] = []
    turn: list[Message] = []
    for by_assistant, group in groupby(messages, lambda message: isinstance(message, Assistant)):
        run = list(group)
        if by_assistant:
            turn = run
            continue
        end = _end_of_results(run, sum(len(calls_of(message)) for message in turn))
        instructions, results, questions = (
            [message for message in run[:end] if isinstance(message, kind)] for kind in (System, ToolResult, User)
        )
        if instructions and has_prefix:
            results[0] = replace(results[0], text=join_texts(*(each.text for each in (*instructions, results[0]))))
            instructions = []
        history += [*instructions, *turn, *results, *questions, *run[end:]]
        turn = []
    return history + turn


def _end_of_results(run: list[Message], calls: int) -> int:
    """The index after the last result that answers a call. Results beyond the number of calls stay where they are."""
    ends = [index + 1 for index, message in enumerate(run) if isinstance(message, ToolResult)]
    return max(ends[:calls], default=0)
