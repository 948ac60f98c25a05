"""Conversations that are written out as one text, with a label before each turn."""

import re
from typing import Any

from .columns import ChatMessage, from_json
from .turns import assistant_calls

_LABELS = (
    re.compile(r"\n\n(Human|Assistant): ?"),  # Anthropic's HH
    re.compile(r"### (Human|Assistant): ?"),  # Guanaco
    re.compile(r"(?:^\s*|\n)(USER|ASSISTANT|FUNCTION RESPONSE): ?"),  # Glaive
)
_ROLES = {"human": "user", "user": "user", "assistant": "assistant", "function response": "tool"}
_CALL = "<functioncall>"
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\})$""", re.DOTALL)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and any(labels.match(value) for labels in _LABELS)


def transcript_messages(text: str, column: str) -> list[ChatMessage]:
    _, *pieces = next(labels for labels in _LABELS if labels.match(text)).split(text)
    messages = []
    for index, (label, said) in enumerate(zip(pieces[::2], pieces[1::2], strict=True)):
        role, content = _ROLES[label.lower()], said.strip().removesuffix("<|endoftext|>").rstrip()
        words, has_call, call = content.partition(_CALL)
        if role == "assistant" and has_call:
            function = from_json(_QUOTED_ARGUMENTS.sub(r"\1\2\3", call), f"{column}, after {_CALL}")
            messages.append(assistant_calls([function], index, words.strip()))
        else:
            messages.append({"role": role, "content": content})
    return messages
