"""Which call each result answers."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby

from .messages import Assistant, Message, ToolResult, calls_of


def pair_results(messages: Sequence[Message], may_guess: Callable[[ToolResult], bool] | None = None) -> dict[int, int]:
    """Maps the index of each tool result to the number of its call, counted over the whole conversation.

    A result answers the call whose ID it has. Some clients reuse IDs, so an ID means the latest turn's calls that had
    it. A result with no known ID answers the last turn's first unanswered call, unless `may_guess` forbids that.
    """
    pairs: dict[int, int] = {}
    by_id: dict[str, deque[int]] = {}
    last_turn: deque[int] = deque()
    answered: set[int] = set()
    count = 0
    for kind, run in groupby(enumerate(messages), lambda each: type(each[1])):
        if kind is Assistant:  # some clients send each of a turn's calls as a message
            last_turn, in_turn = deque(), dict[str, deque[int]]()
            for call in (call for _, message in run for call in calls_of(message)):
                if call.id:
                    in_turn.setdefault(call.id, deque()).append(count)
                last_turn.append(count)
                count += 1
            by_id |= in_turn
            continue
        results = [(index, message) for index, message in run if isinstance(message, ToolResult)]
        for index, result in results:
            if numbers := by_id.get(result.call_id):
                pairs[index] = numbers.popleft() if len(numbers) > 1 else numbers[0]
                answered.add(pairs[index])
        for index, result in results:
            if index not in pairs and (may_guess is None or may_guess(result)):
                while last_turn and last_turn[0] in answered:
                    last_turn.popleft()
                if last_turn:
                    pairs[index] = last_turn.popleft()
    return pairs
