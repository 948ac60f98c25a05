"""A folder of recordings, for a server that answers from them."""

import json
from pathlib import Path
from typing import Any

from tokenkeep.recording import Recording

from ..core.messages import without_nulls
from ..errors import ApiError, CommandError
from .recorder import CREDENTIALS
from .replay import load_recording

# These change how a reply is delivered, and nothing in it.
_DELIVERY = ("stream", "stream_options", "user", "rid", *CREDENTIALS)


class RecordingFolder:
    """Finds recordings by their requests. Several of one request are played in turn, oldest first."""

    def __init__(self, folder: Path) -> None:
        self._paths: dict[str, list[Path]] = {}
        self.models: set[str] = set()
        for path in sorted(folder.glob("*.jsonl")):
            head = load_recording(path).request
            self.models.update(filter(None, [head.model]))
            if isinstance(head.body, dict):
                self._paths.setdefault(_key(head.route, head.body), []).append(path)
        if not self._paths:
            raise CommandError(f"--replay {folder} holds no recordings")

    def __len__(self) -> int:
        return sum(map(len, self._paths.values()))

    def find(self, route: str, body: dict[str, Any]) -> Recording:
        if not (paths := self._paths.get(_key(route, body))):
            message = f"none of the {len(self)} recordings is of this request; every field but stream must be the same"
            raise ApiError(404, "not_recorded", message)
        paths.append(paths.pop(0))
        return load_recording(paths[-1])


def _key(route: str, body: dict[str, Any]) -> str:
    fields = {name: value for name, value in without_nulls(body).items() if name not in _DELIVERY}
    return route + json.dumps(fields, sort_keys=True)
