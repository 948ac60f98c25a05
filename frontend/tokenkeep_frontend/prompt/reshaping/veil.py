"""Letters that the template sees and the prompt does not.

Inside a marker, they keep the template from cutting the text there or refusing it. As a message's whole text, they
pass a check that it is not empty.
"""

import re
import secrets

VEIL = f"v{secrets.token_hex(6)}"

_TAG_START = re.compile(r"<(?=[^<>\s]{2,40}>)")


def veil_tags(text: str) -> str:
    return _TAG_START.sub(f"<{VEIL}", text)


def unveil(text: str) -> str:
    return text.replace(VEIL, "")
