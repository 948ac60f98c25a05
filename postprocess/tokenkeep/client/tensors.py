"""Reads an episode in the safetensors format: the header's length in 8 bytes, the header in JSON, then the tensors."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from msgspec.json import decode
from numpy.typing import NDArray

from .sample import Sample


def header_end(data: bytearray) -> int:
    """The offset at which the header ends. It lies beyond the end of `data` until the whole header has arrived."""
    return 8 + int.from_bytes(data[:8], "little")


def read_episode(data: bytearray, roles: Collection[str]) -> tuple[dict[str, Any], list[Sample]]:
    """The episode's description, and its samples of these roles. With no roles, the header is enough."""
    start = header_end(data)
    header = decode(data[8:start])
    episode = decode(header.pop("__metadata__")["episode"])
    entries: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, entry in header.items():
        number, _, key = name.partition(".")
        entries[int(number)][key] = entry
    samples = []
    for number, described in enumerate(episode["samples"]):
        if described["role"] in roles:
            arrays = {key: _view(data, start, entry) for key, entry in entries[number].items()}
            samples.append(_sample(episode, described, arrays))
    return episode, samples


def _view(data: bytearray, start: int, entry: dict[str, Any]) -> NDArray[Any]:
    kind, bits = entry["dtype"][0].lower(), int(entry["dtype"][1:])
    flat = np.frombuffer(data, f"<{kind}{bits // 8}", math.prod(entry["shape"]), start + entry["data_offsets"][0])
    return flat.reshape(entry["shape"])


def _sample(episode: dict[str, Any], described: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Sample:
    image_tokens = arrays.pop("image_tokens", np.zeros((0, 2), np.int64))
    return Sample(
        input_ids=arrays.pop("input_ids"),
        loss_mask=arrays.pop("loss_mask").view(np.bool_),
        logprobs=arrays.pop("logprobs"),
        images=[arrays.pop(f"images.{number}").tobytes() for number in range(len(image_tokens))],
        image_tokens=image_tokens,
        columns=arrays,
        turns=_turns(episode["samples"], described),
        role=described["role"],
        agent=described["agent"],
        branch=described["branch"],
        episode_id=episode["id"],
        group=episode["group"],
        reward=episode["reward"],
        rewards=episode["rewards"] or {},
        metadata=episode["metadata"],
        errors=episode["errors"],
        limit=episode["limit"],
    )


def _turns(samples: list[dict[str, Any]], sample: dict[str, Any]) -> list[dict[str, Any]]:
    """Collect a sample's turns along its chain of shared samples, since only the sample that trains a turn lists it."""
    parts = [sample["turns"]]
    while sample["shared"]:
        wanted = sample["shared"]["turns"]
        sample = samples[sample["shared"]["sample"]]
        if sample["shared"]:
            wanted -= sample["shared"]["turns"]
        parts.append(sample["turns"][:wanted])
    return [turn for part in reversed(parts) for turn in part]
