"""Tells which API a reply is of, and adds it up."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ..errors import CommandError, or_fail
from ..files import Saved
from . import completions, messages, responses, wire
from .received import Received


def read_reply(saved: Saved, source: str) -> Received:
    received = Received(saved.documents, streamed=saved.streamed)

    def add(as_chunk: Callable[[dict[str, Any]], wire.Chunk], api: str) -> None:
        for number, document in enumerate(saved.documents, 1):
            where = f"{source}, event {number}" if saved.streamed else source
            with or_fail(f"{where}: this is not a {api} reply", (msgspec.ValidationError, ValueError)):
                received.add(as_chunk(document))

    first, keys = saved.documents[0], _keys_of_choices(saved)
    if messages.is_of_messages(first):
        add(messages.as_chunk, "Messages")
    elif responses.is_of_responses(first):
        reader = responses.ResponsesReader(saved.documents[-1])
        add(reader.as_chunk, "Responses")
        for choice in received.choices.values():
            choice.answer_only = not reader.has_all_logprobs
    elif keys & {"delta", "message"}:
        add(partial(msgspec.convert, type=wire.Chunk), "chat")
    elif "text" in keys:
        add(completions.as_chunk, "Completions")
        completions.set_echo_apart(received)
        received.parses_reasoning = received.parses_calls = False
    else:
        add(partial(msgspec.convert, type=wire.Chunk), "chat or Messages")
        if not received.errors:
            is_capture = "output_ids" in received.fields
            advice = "; for a capture of /generate, use `tokenkeep replay --model`" if is_capture else ""
            raise CommandError(
                f"{source} is not a chat reply, nor one of Completions, Responses or Messages, nor a row: "
                f"no choice has a message, a delta or a text{advice}"
            )
    return received


def _keys_of_choices(saved: Saved) -> set[str]:
    lists = [document["choices"] for document in saved.documents if isinstance(document.get("choices"), list)]
    return {key for choices in lists for choice in choices if isinstance(choice, dict) for key in choice}
