"""The last check of a prompt, for what no sample foresaw: is any message's text left out?

Templates trim and quote text, so this looks for a few words from either end of each.
"""

import json
import re

from tokenkeep.formats import Format

from ..messages import Message
from .markup import split
from .needs import Needs

_WORDS = re.compile(r"\w+(?: \w+)*")
_END = 60  # characters
_FRAMING = 1000  # more than usually lies between two messages


def first_missing(messages: list[Message], prompt: str, needs: Needs, format: Format) -> int | None:
    """Reasoning, and the assistant's words before the last question, are the template's to drop."""
    question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    position = 0
    for index, message in enumerate(messages):
        text = message["content"]
        if not text:
            continue
        if (start := prompt.find(text[:_END], position, position + _FRAMING)) >= 0 and message["role"] != "assistant":
            position = start + len(text)  # as nearly always
            continue
        if message["role"] == "assistant":
            if index < question:
                continue
            parts = split(text, needs, format)
            text = parts.answer if parts else text
        found = _find(text, prompt, position)
        if found is None:
            return index
        position = found
    return None


def _find(text: str, prompt: str, position: int) -> int | None:
    """Searching outwards from the last message's place keeps the whole check linear, also where some were moved."""
    signs = [sign for end in (text[-_END:], text[:_END]) if (sign := max(_WORDS.findall(end), key=len, default=""))]
    if not signs:
        return position
    signs += [json.dumps(sign)[1:-1] for sign in signs if not sign.isascii()]
    reach = 2 * len(text) + _FRAMING
    while True:
        start = max(0, position - reach)
        for sign in signs:
            for begin in position, start:
                if (found := prompt.find(sign, begin, position + reach)) >= 0:
                    return found
        if reach > len(prompt):
            return None
        reach *= 4
