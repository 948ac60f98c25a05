"""The markers of the formats that we know, and what markup looks like in any other."""

import re
from collections.abc import Iterable

from tokenkeep.declarations import Calls, markers_of
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS

# No prose has a tag with a bar in it, as `<|im_end|>` and `<turn|>` have. DeepSeek's bars are full-width.
_BARRED = r"</?[|｜][^<>\n]{1,60}>|<[^<>\s]{1,60}[|｜]>|\[\|\w+\|\]"
_END = r"</s>|<(?:\w+:)?(?:eos|EOS|end_of_\w+)>|\[EOS\]|\[e~\["
_END_NAME = r"(?i:(?:\w+_)?eo[stm](?:_id)?|im_end|end|return|end.?of.?(?:text|turn|sentence|msg)\w*)"
_PLAIN = r"</?\w[\w:.-]{0,60}>|\[/?[A-Z][A-Z\d_ ]{2,40}\]|◁/?\w+▷"

TAG = re.compile(f"{_BARRED}|{_END}|{_PLAIN}")

SPECIAL = re.compile(f"{_BARRED}|{_END}")
"""Tags that cannot be part of an answer, as `</div>` can."""

END_OF_TURN = re.compile(rf"{_END}|<turn\|>|[<\[][|｜]{_END_NAME}[|｜][>\]]")

# The role, channel or recipient of a message: a word after a barred tag, up to the next tag or line.
_HEADER = re.compile(rf"(?:{_BARRED}|^(?= to=))[a-z]*(?: to(?:=[\w.-]*)? ?)?(?=<[|｜]|\n)")
_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)


def tag_like(literals: Iterable[bytes]) -> list[str]:
    """The literals that look like tags. Others, such as `[` and `to=`, also occur in ordinary text."""
    return [text for text in dict.fromkeys(literal.decode() for literal in literals) if TAG.search(text)]


TOOL_PARSER_MARKERS = {name: tag_like(markers_of(each)) for name, each in TOOL_FORMATS.items()}
_CALLS = [calls for calls in TOOL_FORMATS.values() if isinstance(calls, Calls)]
REASONING_MARKERS = tag_like(markers_of(*REASONING_FORMATS.values()))
# The markers of arguments are left out: any XML may have a `</parameter>`.
CALL_MARKERS = tag_like(
    [*(calls.opener for calls in _CALLS), *filter(re.compile(rb"(?i)call|invoke").search, markers_of(*_CALLS))]
)


def without_tags(text: str) -> str:
    return TAG.sub(" ", text)


def without_markup(text: str) -> str:
    return without_tags(_HEADER.sub(" ", text))


def without_code(text: str) -> str:
    """An answer may quote markers."""
    return _CODE.sub(" ", text)
