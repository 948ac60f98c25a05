"""One file for each kind of body that a call can have."""

from collections.abc import Callable
from typing import Any

from ...declarations import Body, Braces, Envelope, Json, NestedTags, Python, Tags
from ..call import Call
from ..scanner import Reading
from . import braces, envelope, json, nested, python, tags

Reader = Callable[[Call, Any, tuple[bytes, ...]], Reading[bool]]
"""Takes the call, the body's declaration and the literals that follow it. Returns whether it reached its proper end."""

READERS: dict[type[Body], Reader] = {
    Envelope: envelope.read,
    Json: json.read,
    Tags: tags.read,
    NestedTags: nested.read,
    Python: python.read,
    Braces: braces.read,
}
