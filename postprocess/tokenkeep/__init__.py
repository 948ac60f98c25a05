"""Turns an engine's tokens into text, reasoning and tool calls, and keeps every token on the way."""

from typing import TYPE_CHECKING

from .completion import Completion
from .events import CallPart, Delta, Finish, Step, Text, TokenError
from .options import Options
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from .keeper import Keeper
else:

    def __getattr__(name: str) -> object:
        """`Keeper` brings all the parsers with it, which a trainer's client and most commands do not need."""
        if name != "Keeper":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .keeper import Keeper

        return Keeper


__all__ = [
    "CallPart",
    "Completion",
    "Delta",
    "Finish",
    "Keeper",
    "Options",
    "Step",
    "Text",
    "TokenError",
    "Vocabulary",
]
