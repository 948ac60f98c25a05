"""Splits a turn with calls into several messages where the template would show only part of it."""

import json
from collections import deque
from itertools import zip_longest

from msgspec.structs import replace

from tokenkeep.declarations import Envelope
from tokenkeep.formats import Format

from ...core.limits import is_deeper
from ...core.messages import Assistant, Message, ToolResult, User, calls_of, join_texts
from .needs import Needs

_SAFE_DEPTH = 32


def fit_calls(messages: list[Message], needs: Needs, format: Format) -> list[Message]:
    """Fit the calls to the template. The messages must have been through `link`."""
    if not needs.shows_calls:
        return [
            _calls_as_text(each, format) if isinstance(each, Assistant) and each.calls else each for each in messages
        ]
    messages = _text_before_results(messages) if needs.puts_text_after_results else _text_before_calls(messages, needs)
    return messages if needs.shows_several_calls else _one_call_per_turn(messages)


def with_shallow_arguments(message: Assistant) -> Assistant:
    """A template that walks arguments with a macro runs out of stack on deep ones, so those become one string."""
    calls = list(message.calls)
    for index, call in enumerate(calls):
        if is_deeper(call.parsed_arguments(), _SAFE_DEPTH):
            calls[index] = replace(call, arguments=json.dumps({"arguments": call.arguments}, ensure_ascii=False))
    return replace(message, calls=tuple(calls))


def _calls_as_text(message: Assistant, format: Format) -> Assistant:
    """Write the calls into the content, for a template that shows no calls and expects the model's own text."""
    calls, envelope = None, Envelope()
    if format.calls and isinstance(format.calls.body, Envelope):
        calls, envelope = format.calls, format.calls.body
    head, tail = ("".join(calls.head), "".join(calls.tail)) if calls else ("", "")
    written = [
        f'{head}{{"{envelope.name_key}": {json.dumps(call.name)}, "{envelope.key}": {call.arguments}}}{tail}'
        for call in message.calls
    ]
    text = "\n".join(written)
    if calls:
        text = "".join((*calls.section_open, calls.between.join(written), *calls.section_close))
    return replace(message, text=join_texts(message.text, text), calls=())


def _text_before_calls(messages: list[Message], needs: Needs) -> list[Message]:
    """Text that would be dropped beside calls becomes a message of its own."""
    if not needs.shows_text_beside_calls:
        dropped = range(len(messages))
    elif not needs.shows_text_beside_later_calls:
        first = next((index for index, each in enumerate(messages) if calls_of(each)), 0)
        dropped = range(first + 1, len(messages))
    elif not needs.keeps_text_beside_calls:
        # The template treats it as reasoning, which may go once the user has spoken again.
        questions = [index for index, each in enumerate(messages) if isinstance(each, User)]
        answers = [index for index, each in enumerate(messages) if isinstance(each, Assistant) and not each.calls]
        dropped = range(max(questions, default=0), max(answers, default=0))
    else:
        return messages
    history: list[Message] = []
    for index, message in enumerate(messages):
        if index in dropped and calls_of(message) and message.text.strip():
            history += [Assistant(text=message.text), replace(message, text="")]
        else:
            history.append(message)
    return history


def _text_before_results(messages: list[Message]) -> list[Message]:
    """Move text ahead of its calls, for a template that would show it after their results, as the turn's answer."""
    question = max((index for index, each in enumerate(messages) if isinstance(each, User)), default=-1)
    history: list[Message] = []
    for index, (message, following) in enumerate(zip_longest(messages, messages[1:])):
        is_answered = isinstance(following, ToolResult)
        if not (isinstance(message, Assistant) and message.calls and message.text.strip() and is_answered):
            history.append(message)
        elif index < question:  # in earlier turns, a template keeps reasoning only beside calls
            history += [Assistant(text=message.text), replace(message, text="")]
        else:
            first = Assistant(reasoning=message.reasoning, text=message.text)
            history += [first, replace(message, reasoning="", text="")]
    return history


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Give each call a turn, followed by its result. Such a template pairs a result with the latest call."""
    history: list[Message] = []
    waiting: deque[Assistant] = deque()
    latest_id = None
    turns: dict[str, Assistant] = {}  # for the latest calls, by their IDs
    for message in messages:
        if isinstance(message, ToolResult):
            shown = turns.get(message.call_id)
            if shown and latest_id != message.call_id and all(turn.calls[0].id != message.call_id for turn in waiting):
                waiting.appendleft(shown)  # another message separated this result from its call, so show the call again
            while waiting and latest_id != message.call_id:
                latest_id = waiting[0].calls[0].id
                history.append(waiting.popleft())
            history.append(message)
            continue
        turn = message if isinstance(message, Assistant) and message.calls else None
        if turn is None or turn.ends_prefix:
            latest_id = waiting[-1].calls[0].id if waiting else latest_id
            history += waiting
            waiting.clear()
        if turn is None:
            history.append(message)
            continue
        waiting.append(replace(turn, calls=turn.calls[:1]))
        waiting += [Assistant(calls=(call,)) for call in turn.calls[1:]]
        latest_id = None
        turns = {} if turn.ends_prefix else {call.id: Assistant(calls=(call,)) for call in turn.calls}
    return [*history, *waiting]
