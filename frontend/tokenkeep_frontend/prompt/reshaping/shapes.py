"""The order of a conversation's roles as a short string, so that a template can be tried on a sample of that shape.

`s` is a system message, `d` a developer's, `u` a user's, `a` an answer, `c` a turn with calls, `t` the result of a
call, and `r` a result that has no call.
"""

import re
from functools import lru_cache

from ...core.messages import Assistant, Developer, Message, System, ToolResult, User, calls_of
from ..samples import sample_call, sample_result

_KINDS: dict[str, type[Message]] = {"s": System, "d": Developer, "u": User, "a": Assistant}
_REPEAT = re.compile(r"(.+)\1$")
_USUAL_LENGTH = 5
_LONGEST = 9  # "suctcactc" is the longest turn without repeats whose roles alternate


def letter_of(message: Message, call_ids: set[str]) -> str:
    if isinstance(message, ToolResult):
        return "t" if message.call_id in call_ids else "r"
    return "c" if calls_of(message) else message.role[0]


@lru_cache(4096)
def shorten(shape: str) -> str:
    """A shorter shape that accepts the same continuations, since templates look back only a question or two."""
    shape = _REPEAT.sub(r"\1", shape)
    while len(shape) > _USUAL_LENGTH and (start := shape.find("u", 2)) > 0:
        shape = ("s" if "s" in shape[:start] else "") + shape[start:]
    return shape if len(shape) <= _LONGEST else shape[:2] + shape[3:]


def sample_of(shape: str) -> tuple[list[Message], list[str]]:
    """A conversation, and for each message a word that only it has."""
    words = [f"word{index:02}" for index in range(len(shape))]
    messages: list[Message] = []
    call_id = "forgotten"
    for letter, word in zip(shape, words, strict=True):
        if letter == "c":
            call_id = f"{word}abc".replace("word", "call")
            messages.append(sample_call({"text": word}, call_id))
        elif letter in "tr":
            messages.append(sample_result(word, call_id if letter == "t" else word.replace("word", "unknown")))
        else:
            messages.append(_KINDS[letter](text=word))
    return messages, words
