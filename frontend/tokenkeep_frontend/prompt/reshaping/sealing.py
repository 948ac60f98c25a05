"""Marks the assistant's turn whose tokens are given.

Whatever is rendered before that turn's end is thrown away, so nothing that follows it may be moved into it or ahead
of it.
"""

from ...core.messages import Message
from .veil import VEIL

_KEY = f"sealed {VEIL}"  # no client can send it


def seal(message: Message) -> Message:
    return message | {_KEY: True}


def is_sealed(message: Message) -> bool:
    return _KEY in message
