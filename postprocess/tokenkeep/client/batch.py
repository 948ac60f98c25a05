"""Samples as one padded batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .sample import Sample


def pad(samples: Iterable[Sample], pad_id: int = 0) -> dict[str, NDArray[Any]]:
    """A row for each sample, padded on the right with zeros. A null reward is NaN. No array's type is narrowed."""
    samples = list(samples)
    if not samples:
        raise ValueError("there are no samples to pad: an episode has none if its harness never got a reply")
    ids = [sample.input_ids for sample in samples]
    lengths = np.array([len(each) for each in ids])
    batch = {
        "input_ids": _stack("input_ids", ids, fill=pad_id),
        "attention_mask": _first(lengths),
        "loss_mask": _stack("loss_mask", [sample.loss_mask for sample in samples]),
        "logprobs": _stack("logprobs", [sample.logprobs for sample in samples]),
        "reward": np.array([sample.reward for sample in samples], np.float64),
    }
    for name in _column_names(samples):
        rows = [sample.columns[name] for sample in samples]
        if name == "sampling_mask":
            batch[name] = _stack_masks(rows, [sample.columns["sampling_mask_sizes"] for sample in samples])
        else:
            batch[name] = _stack(name, rows)
    if any(sample.images for sample in samples):
        batch["image_tokens"] = _stack("image_tokens", [sample.image_tokens for sample in samples])
    return batch


def _column_names(samples: list[Sample]) -> list[str]:
    names = sorted({name for sample in samples for name in sample.columns})
    for sample in samples:
        for name in names:
            if name not in sample.columns:
                raise ValueError(f"some samples have the column {name}, but those of {sample.episode_id} do not")
    return names


def _stack(name: str, rows: list[NDArray[Any]], fill: int = 0) -> NDArray[Any]:
    shapes = sorted({row.shape[1:] for row in rows})
    if len(shapes) > 1:  # zeros would pass for real alternatives or experts
        raise ValueError(f"a token's {name} has the shape {shapes[0]} in one sample and {shapes[-1]} in another")
    dtype = np.result_type(*{row.dtype for row in rows})
    stacked = np.empty((len(rows), max(map(len, rows)), *shapes[0]), dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
        target[len(row) :] = fill
    return stacked


def _stack_masks(masks: list[NDArray[Any]], sizes: list[NDArray[Any]]) -> NDArray[Any]:
    """Stack into the shape (samples, tokens, largest mask). The padding is -1, since 0 is a token ID."""
    is_used = _first(_stack("sampling_mask_sizes", sizes))
    stacked = np.full(is_used.shape, -1, masks[0].dtype)
    stacked[is_used] = np.concatenate(masks)
    return stacked


def _first(counts: NDArray[Any]) -> NDArray[np.bool_]:
    """A row for each count, true in its first `count` places: [1, 2] gives [[True, False], [True, True]]."""
    mask: NDArray[np.bool_] = np.arange(counts.max()) < counts[..., None]
    return mask
