"""Other people's text, on its way to a terminal."""


def printable(text: str, keep: str = "") -> str:
    """The text with escapes in place of control and other invisible characters, but for those in `keep`."""
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode() for char in text
    )
