"""Tells which API a reply is of, and adds it up."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ..errors import CommandError
from ..files import Saved
from . import completions, messages, responses, wire
from .received import Received


def read_reply(saved: Saved, source: str) -> Received:
    received = Received(saved.documents, streamed=saved.streamed)
    first, keys = saved.documents[0], _keys_of_choices(saved)
    if messages.is_of_messages(first):
        _add(received, saved, messages.as_chunk, source, "Messages")
    elif responses.is_of_responses(first):
        reader = responses.ResponsesReader(saved.documents[-1])
        _add(received, saved, reader.as_chunk, source, "Responses")
        for choice in received.choices.values():
            choice.answer_only = not reader.has_all_logprobs
    elif keys & {"delta", "message"}:
        _add(received, saved, partial(msgspec.convert, type=wire.Chunk), source, "chat")
    elif "text" in keys:
        _add(received, saved, completions.as_chunk, source, "Completions")
        completions.set_echo_apart(received)
        received.parses_reasoning = received.parses_calls = False
    else:
        _add(received, saved, partial(msgspec.convert, type=wire.Chunk), source, "chat or Messages")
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


def _add(
    received: Received, saved: Saved, as_chunk: Callable[[dict[str, Any]], wire.Chunk], source: str, api: str
) -> None:
    for number, document in enumerate(saved.documents, 1):
        try:
            received.add(as_chunk(document))
        except (msgspec.ValidationError, ValueError) as error:
            where = f"{source}, event {number}" if saved.streamed else source
            raise CommandError(f"{where}: this is not a {api} reply: {error}") from None
