"""Turns with calls, taken apart where the template would show only some of one."""

import json
from collections import deque

from tokenkeep.declarations import Envelope
from tokenkeep.formats import Format

from ...core.messages import Message, join_texts
from ..spelling import arguments_text
from .needs import Needs
from .sealing import is_sealed


def fit_calls(messages: list[Message], needs: Needs, format: Format) -> list[Message]:
    """For messages from `link`."""
    if not needs.shows_calls:
        return [_calls_as_text(each, format) if "tool_calls" in each else each for each in messages]
    messages = _text_before_calls(messages, needs)
    return messages if needs.shows_several_calls else _one_call_per_turn(messages)


def _calls_as_text(message: Message, format: Format) -> Message:
    """Such a template expects the content to be what the model wrote."""
    calls, envelope = None, Envelope()
    if format.calls and isinstance(format.calls.body, Envelope):
        calls, envelope = format.calls, format.calls.body
    head, tail = ("".join(calls.head), "".join(calls.tail)) if calls else ("", "")
    written = []
    for call in message["tool_calls"]:
        name, arguments = json.dumps(call["function"]["name"]), arguments_text(call["function"]["arguments"])
        written.append(f'{head}{{"{envelope.name_key}": {name}, "{envelope.key}": {arguments}}}{tail}')
    text = "\n".join(written)
    if calls:
        text = "".join((*calls.section_open, calls.between.join(written), *calls.section_close))
    others = {field: value for field, value in message.items() if field != "tool_calls"}
    return others | {"content": join_texts(message["content"], text)}


def _text_before_calls(messages: list[Message], needs: Needs) -> list[Message]:
    """Text that would be dropped beside calls becomes a message of its own."""
    dropped = range(0)
    if not needs.shows_text_beside_calls:
        dropped = range(len(messages))
    elif not needs.shows_text_beside_later_calls:
        first = next((index for index, each in enumerate(messages) if "tool_calls" in each), 0)
        dropped = range(first + 1, len(messages))
    elif not needs.keeps_text_beside_calls:
        # The template treats it as reasoning, which may go once the user has spoken again.
        questions = [index for index, each in enumerate(messages) if each["role"] == "user"]
        answers = [i for i, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each]
        dropped = range(max(questions, default=0), max(answers, default=0))
    history = []
    for index, message in enumerate(messages):
        if index in dropped and "tool_calls" in message and message["content"].strip():
            history.append({"role": "assistant", "content": message["content"]})
            history.append(message | {"content": ""})
        else:
            history.append(message)
    return history


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Each result comes right after its call, since such a template takes it to be the latest call's."""
    history: list[Message] = []
    waiting: deque[Message] = deque()
    latest_id = None
    turns: dict[str, Message] = {}  # for the latest calls, by their IDs
    for message in messages:
        if message["role"] == "tool":
            shown = turns.get(message["tool_call_id"])
            if shown and latest_id != message["tool_call_id"] and not _has_call(waiting, message["tool_call_id"]):
                waiting.appendleft(shown)  # another message came between the results, and this one's call before it
            while waiting and latest_id != message["tool_call_id"]:
                history.append(waiting.popleft())
                latest_id = history[-1]["tool_calls"][0]["id"]
            history.append(message)
            continue
        if "tool_calls" not in message or is_sealed(message):
            latest_id = waiting[-1]["tool_calls"][0]["id"] if waiting else latest_id
            history += waiting
            waiting.clear()
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            waiting.append(message | {"tool_calls": [first]})
            waiting += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
            latest_id = None
            calls = [] if is_sealed(message) else message["tool_calls"]
            turns = {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls}
        else:
            history.append(message)
    return history + list(waiting)


def _has_call(turns: deque[Message], call_id: str) -> bool:
    return any(turn["tool_calls"][0]["id"] == call_id for turn in turns)
