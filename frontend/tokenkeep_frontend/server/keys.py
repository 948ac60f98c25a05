"""Who may ask what.

An episode that the server names has a key of its own. Its ID is a digest of that key, so any host can check the key
without the store, and nothing that is stored or listed gives it away.
"""

import hashlib
import hmac
import secrets

from ..api.conventions import Conventions
from ..errors import ApiError
from ..settings import ServerSettings
from .http import Exchange

ISSUED = "ep~"
"""The prefix of an episode ID that the server issued. No ID that a trainer chooses has a `~`."""


def new_episode() -> tuple[str, str]:
    """A new episode's ID and its key."""
    key = f"tk-{secrets.token_hex(24)}"
    return _id_for(key.encode()), key


def is_issued(episode_id: str) -> bool:
    return episode_id.startswith(ISSUED)


def is_trainer(exchange: Exchange, conventions: Conventions, settings: ServerSettings) -> bool:
    return _has(exchange, conventions, settings.trainer_key)


def check_trainer(exchange: Exchange, conventions: Conventions, settings: ServerSettings) -> None:
    if not settings.trainer_key:
        problem = "this route takes the trainer's key, and this server has none: start it with --episodes PATH"
        raise ApiError(401, "invalid_api_key", problem)
    if not is_trainer(exchange, conventions, settings):
        raise _refusal("the trainer's key", conventions)


def check_client(exchange: Exchange, conventions: Conventions, settings: ServerSettings, episode_id: str) -> None:
    """`episode_id` is empty outside an episode."""
    if is_issued(episode_id):
        is_its_own = any(_id_for(given) == episode_id for given in conventions.keys_in(exchange.headers))
        if not is_its_own and not is_trainer(exchange, conventions, settings):
            raise _refusal("this episode's key", conventions)
    elif settings.api_key and not _has(exchange, conventions, settings.api_key):
        raise _refusal("this server's key", conventions)


def _id_for(key: bytes) -> str:
    return ISSUED + hashlib.sha256(key).hexdigest()[:32]


def _has(exchange: Exchange, conventions: Conventions, key: str | None) -> bool:
    given = conventions.keys_in(exchange.headers)
    return key is not None and any(hmac.compare_digest(each, key.encode()) for each in given)


def _refusal(whose: str, conventions: Conventions) -> ApiError:
    return ApiError(401, "invalid_api_key", f"send {whose} as `{conventions.key_header}`")
