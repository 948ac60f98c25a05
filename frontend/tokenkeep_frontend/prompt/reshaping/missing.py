"""The last check of a prompt, for what no sample foresaw: is any message's text left out?

Templates trim and quote text, so this looks for a few words from either end of each.
"""

import json
import re
from collections.abc import Sequence
from itertools import product

from tokenkeep.formats import Format

from ...core.messages import Assistant, Message, User
from .linking import in_order_of_calls
from .markup import split
from .needs import Needs

_WORDS = re.compile(r"\w+(?: \w+)*")
_END = 60  # characters
_FRAMING = 1000  # more than usually lies between two messages


def first_missing(messages: Sequence[Message], prompt: str, needs: Needs, format: Format, start: int = 0) -> int | None:
    """The index of the first message from `start` on that the prompt lacks.

    The template is allowed to drop reasoning, and the assistant's words before the last question.
    """
    question = max((index for index, message in enumerate(messages) if isinstance(message, User)), default=-1)
    position = 0
    by_role: dict[str, int] = {}  # a template may gather a role's messages in one place
    for index in in_order_of_calls(messages):
        role, text = messages[index].role, messages[index].text
        if not text or index < start:
            continue
        if (found := prompt.find(text[:_END], position, position + _FRAMING)) >= 0 and role != Assistant.role:
            position = by_role[role] = found + len(text)  # as nearly always
            continue
        if role == Assistant.role:
            if index < question:
                continue
            parts = split(text, needs, format)
            text = parts.answer if parts else text
        place = _find(text, prompt, (position, by_role.get(role, position)))
        if place is None:
            return index
        position = by_role[role] = place
    return None


def _find(text: str, prompt: str, positions: tuple[int, int]) -> int | None:
    """Find the text by searching outwards from earlier messages, which keeps the check linear even if some moved."""
    signs = [sign for end in (text[-_END:], text[:_END]) if (sign := max(_WORDS.findall(end), key=len, default=""))]
    if not signs:
        return positions[0]
    signs += [json.dumps(sign)[1:-1] for sign in signs if not sign.isascii()]
    reach = 2 * len(text) + _FRAMING
    while True:
        for position, sign in product(positions, signs):
            for begin in position, max(0, position - reach):
                if (found := prompt.find(sign, begin, position + reach)) >= 0:
                    return found
        if reach > len(prompt):
            return None
        reach *= 4
