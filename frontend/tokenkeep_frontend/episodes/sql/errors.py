"""What an episode's latest calls were refused or failed with."""

from msgspec.structs import asdict

from ..records import FailedCall
from ..store import KEPT_ERRORS
from .database import Statement

OF_EPISODE = "SELECT status, code, message, time FROM errors WHERE episode = :episode ORDER BY time"

_ADDING = (
    "INSERT INTO errors VALUES (:episode, :time, :call, :status, :code, :message) ON CONFLICT DO NOTHING",
    f"""DELETE FROM errors WHERE episode = :episode AND call NOT IN (
        SELECT call FROM errors WHERE episode = :episode ORDER BY time DESC LIMIT {KEPT_ERRORS}
    )""",
    "UPDATE episodes SET updated = :now, limit_reached = coalesce(:limit, limit_reached) WHERE key = :episode",
)


def adding(episode: int, call: FailedCall) -> list[Statement]:
    values = asdict(call.error) | {"episode": episode, "call": call.id, "limit": call.limit}
    return [(statement, values) for statement in _ADDING]
