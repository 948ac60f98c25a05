"""A trainer's name for the weights, in place of the engines' own."""

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from .base import DEFAULT_VERSION, UNKNOWN_VERSION, Job


class Label(Struct, frozen=True):
    version: str
    replaces: frozenset[str] = frozenset()
    """What the engines called the weights when it was given. Without any, it is only a salt."""

    def salted(self, job: Job) -> Job:
        """So that the weights use nothing that earlier ones cached."""
        own = job.routing.cache_salt
        salt = encode([self.version, own]).decode() if own else self.version
        return replace(job, routing=replace(job.routing, cache_salt=salt))


class Versions:
    def __init__(self) -> None:
        self.label: Label | None = None
        self.last_reported = DEFAULT_VERSION
        self.superseded: tuple[Label, str] | None = None
        """A label under which an engine has reported a new version of its own, and that version."""

    def name(self, reported: str, label: Label | None) -> str:
        """For tokens of a job that was sent under this label."""
        if reported != UNKNOWN_VERSION:
            self.last_reported = reported
        if not label or not label.replaces:
            return reported
        if reported in label.replaces or reported in (label.version, UNKNOWN_VERSION):
            return label.version
        self.superseded = label, reported
        return reported
