"""A trainer's name for the weights, in place of the engines' own."""

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from .base import DEFAULT_VERSION, UNKNOWN_VERSION, Job


class Label(Struct, frozen=True):
    version: str
    replaces: frozenset[str] = frozenset()
    """The engines' own versions at the time, which this label replaces. If empty, it only salts the cache."""

    def salted(self, job: Job) -> Job:
        """The job with this version in its cache salt, so that it reuses nothing that earlier weights cached."""
        own = job.routing.cache_salt
        salt = encode([self.version, own]).decode() if own else self.version
        return replace(job, routing=replace(job.routing, cache_salt=salt))


class Versions:
    def __init__(self) -> None:
        self.label: Label | None = None
        self.last_reported = DEFAULT_VERSION
        self.superseded: tuple[Label, str] | None = None
        """Set when an engine reports a version that a label does not replace: that label, and the new version."""

    def name(self, reported: str, label: Label | None) -> str:
        """The version to show for tokens that the engine reported as `reported`, in a job sent under `label`."""
        if reported != UNKNOWN_VERSION:
            self.last_reported = reported
        if not label or not label.replaces:
            return reported
        if reported in label.replaces or reported in (label.version, UNKNOWN_VERSION):
            return label.version
        self.superseded = label, reported
        return reported
