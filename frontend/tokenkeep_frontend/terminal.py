"""Makes users' and models' text safe to print to a terminal."""

import re

_BARE_CONTROLS = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "") -> str:
    """The text with escapes in place of control and other invisible characters, but for those in `keep`."""
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode() for char in text
    )


def printable_json(data: bytes) -> str:
    """The same JSON, with escapes for the controls that JSON leaves bare and terminals obey."""
    return _BARE_CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", data.decode())
