"""What a trainer has told all workers, and how far each has followed. The store is all that they share."""

from msgspec import Struct

from ..engines.base import Load, Weights
from ..engines.versions import Label

SILENT_SECONDS = 30
"""Nothing waits for a worker that has had no heartbeat for so long."""


class Update(Struct, frozen=True):
    revision: int
    weights: Weights


class Control(Struct, frozen=True, kw_only=True):
    revision: int = 0
    """Counts the changes that workers are to follow."""
    paused: bool = False
    aborts: int = 0
    """How often all calls were aborted."""
    label: Label | None = None
    mixed: str = ""
    """Why the engines may not all have the same weights, if that is so."""
    update: Update | None = None
    """The latest weights for local engines. Each worker has its own engine, and so must load them itself."""


class Worker(Struct, frozen=True, kw_only=True):
    followed: int = -1
    """The latest revision of the control whose work it has done."""
    load: Load | None = None
    """How its local engine took the latest update."""
    is_updating: bool = False
    """It is answering a request to update the weights."""
