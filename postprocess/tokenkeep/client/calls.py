"""What is sent to each route, and how its answer is read. Nothing here does I/O, so both clients use it."""

import json
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, SupportsFloat, TypedDict, TypeVar
from urllib.parse import quote

from .sample import Sample
from .tensors import read_episode

Result = TypeVar("Result")

TRAINED_ROLES = ("main", "subagent")
_ROLES = (*TRAINED_ROLES, "side", "discarded")
_AS_TENSORS = {"format": "safetensors"}


@dataclass(frozen=True)
class Call(Generic[Result]):
    method: str
    path: str
    read: Callable[[bytearray], Result]
    body: bytes | None = None
    query: Mapping[str, Any] = field(default_factory=dict)
    repeat: Literal["always", "if_unavailable", "if_unsent"] = "always"
    """When to retry after a transient failure. `if_unavailable` adds the statuses 429 and 503 to `if_unsent`."""
    wait: float | None = None
    """How long the server may hold back its answer on purpose. Such a call does not queue behind the others."""
    reads_tensors: bool = True
    """Whether the tensors are needed. If not, the client hangs up on a long answer after the safetensors header."""
    is_hurried: bool = False
    """The caller is being interrupted, and should not be held up by a server that is away."""


class Settings(TypedDict, total=False):
    group: str | None
    sampling: Mapping[str, Any] | None
    limits: Mapping[str, int] | None
    columns: Mapping[str, Any] | None
    keep_reasoning: bool
    metadata: Any


def open_episode(settings: Settings) -> Call[tuple[str, str]]:
    """The call's result is the episode's ID and its API key."""

    def read(data: bytearray) -> tuple[str, str]:
        episode = json.loads(data)
        return episode["id"], episode["api_key"]

    return Call("POST", "/episodes", read, _body(**settings), repeat="if_unavailable")


def finish(
    episode_id: str,
    reward: SupportsFloat | None,
    rewards: Mapping[str, SupportsFloat] | None,
    metadata: Any,
    read: Callable[[bytearray], Result],
) -> Call[Result]:
    if reward is not None:
        reward = _number("reward", reward)
    if rewards is not None:
        rewards = {name: _number(f"rewards[{name!r}]", value) for name, value in rewards.items()}
    body = _body(reward=reward, rewards=rewards, metadata=metadata)
    return Call("POST", f"{path_of(episode_id)}/finish", read, body, _AS_TENSORS)


def samples(episode_id: str, roles: Collection[str]) -> Call[list[Sample]]:
    check_roles(roles)
    return Call("GET", path_of(episode_id), lambda data: read_episode(data, roles)[1], query=_AS_TENSORS)


def delete(episode_id: str) -> Call[None]:
    return Call("DELETE", path_of(episode_id), _nothing)


def pause() -> Call[None]:
    return Call("POST", "/pause_generation", _nothing, _body(), wait=math.inf)


def go_on(weight_version: str | int | None) -> Call[None]:
    return Call("POST", "/continue_generation", _nothing, _body(weight_version=_version(weight_version)), wait=0)


def update_weights(
    model_path: str | os.PathLike[str], weight_version: str | int | None, fields: Mapping[str, Any]
) -> Call[str]:
    """The call's result is the new weight version."""

    def read(data: bytearray) -> str:
        return str(json.loads(data)["weight_version"])

    # An engine has its own working directory, so a local path is made absolute. Anything else is sent as given, since
    # it may be a path on the engine's machine or a name on a model hub.
    path = Path(model_path).absolute() if os.path.exists(model_path) else model_path
    body = _body(model_path=os.fspath(path), weight_version=_version(weight_version), **fields)
    return Call("POST", "/update_weights_from_disk", read, body, repeat="if_unsent", wait=math.inf)


def abort_all() -> Call[None]:
    return Call("POST", "/abort_request", _nothing, _body(abort_all=True), wait=0)


def path_of(episode_id: str) -> str:
    if not episode_id.strip("."):  # in a URL, these would name another route
        raise ValueError(f"{episode_id!r} is not an episode's ID")
    return f"/episodes/{quote(episode_id, safe='')}"


def check_roles(roles: Collection[str]) -> None:
    if isinstance(roles, str) or not set(roles) <= set(_ROLES):
        raise ValueError(f"roles must be a list of some of {', '.join(_ROLES)}, not {roles!r}")


def _nothing(data: bytearray) -> None:
    pass


def _version(version: str | int | None) -> str | None:
    return None if version is None else str(version)


def _number(name: str, value: Any) -> float:
    """NumPy's and PyTorch's scalars count, and so do their arrays of one element."""
    try:
        number = value.item() if hasattr(value, "item") else value
        is_finite = math.isfinite(number)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be one number, not {value!r}") from None
    if not is_finite:
        raise ValueError(f"{name} must be finite, not {number}")
    return float(number)


def _body(**fields: Any) -> bytes:
    members = []
    for name, value in fields.items():
        if value is not None:
            try:
                members.append(f"{json.dumps(name)}:{json.dumps(value, allow_nan=False, default=_plain)}")
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} cannot be sent as JSON: {error}") from None
    return ("{" + ",".join(members) + "}").encode()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")
