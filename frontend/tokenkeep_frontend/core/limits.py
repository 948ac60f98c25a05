"""The limits that no flag changes. docs/reference/server.md lists them."""

import gc
from typing import Any

JSON_DEPTH = 128
ARGUMENTS_DEPTH = 800
JSON_CONTAINERS = 2_000_000
CHOICES = 1024
STOPS = 64
STOP_BYTES = 1024
ALTERNATIVES = 128
SCORED_TOKENS = 1024
HEADER_BYTES = 64 << 10
REFERENCED_CHARACTERS = 16_000_000
IMAGES = 256
IMAGE_BYTES = 20 << 20


def is_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        if not (level := gc.get_referents(*level)):  # this lists the contents of all lists and dicts at C speed
            return False
    return any(isinstance(each, dict | list) for each in level)
