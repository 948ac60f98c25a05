"""The trainer's key. A server with a store always has one, since the policy in training can read its harness's key."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..errors import CommandError, or_fail
from ..files import make_private, read_text
from ..settings import ServerSettings


def with_trainer_key(settings: ServerSettings) -> ServerSettings:
    """Unless a flag gives the key, it is the one in a file beside the store, which the first start makes."""
    if settings.trainer_key:
        return settings
    path = Path(f"{settings.episodes}.key")
    if not path.exists():
        _make(path)
    make_private(path)
    key = read_text(path).strip()
    if not key or not key.isascii() or not key.isprintable():
        raise CommandError(f"{path} must hold the trainer's key, as one line of ASCII: delete it to have one made")
    if key == (settings.api_key or "").strip():
        raise CommandError(f"the trainer's key in {path} must differ from --api-key, which the harness has")
    return replace(settings, trainer_key=key, trainer_key_file=str(path))


def _make(path: Path) -> None:
    """Write a new key. The file appears whole, and if two servers start together, both use the first one's key."""
    failing = or_fail(f"cannot write {path}", advice="Give the key with --trainer-key")
    with failing, tempfile.NamedTemporaryFile(dir=path.parent, prefix=".key-") as draft:
        draft.write(secrets.token_hex(24).encode())
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            path.hardlink_to(draft.name)
