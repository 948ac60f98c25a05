"""Turns an engine's tokens into text, reasoning and tool calls, and keeps every token on the way."""

from .completion import Completion
from .events import CallPart, Delta, Finish, Step, Text, TokenError
from .keeper import Keeper
from .options import Options
from .vocabulary import Vocabulary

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
