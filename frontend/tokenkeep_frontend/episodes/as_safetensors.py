"""An episode in the safetensors format. Its own library would need the whole file in memory, and stall the worker."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.json import encode
from numpy.typing import DTypeLike, NDArray

from ..core.sample import SAMPLE_COLUMNS, Ragged, Sample, SampleTurn
from ..errors import bad_request
from .as_json import describe_fully, describe_sample, describe_turns
from .samples import samples_of
from .tree import Tree

Rows = Sequence[Any] | NDArray[Any]

_NUMBERS_AT_ONCE = 1 << 15
_HEADER_BYTES = 100_000_000  # `safetensors` loads no more


@dataclass
class _Tensor:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[Rows]]
    """Gives its rows, some at a time. They are made when written, since samples can be far larger than the tree."""

    def pieces(self) -> Iterator[bytes]:
        rows = max(1, _NUMBERS_AT_ONCE // math.prod(self.shape[1:]))
        for part in self.parts():
            for start in range(0, len(part), rows):
                yield np.asarray(part[start : start + rows], self.dtype.newbyteorder("<")).tobytes()


def episode_as_safetensors(tree: Tree) -> Iterator[bytes]:
    """The tensors of sample N are named `N.key`."""
    samples, has_images = samples_of(tree), tree.has_images
    named: list[tuple[str, _Tensor]] = []
    for sample in samples:
        tensors = _columns_of(sample) | (_images_of(sample) if has_images else {})
        named += [(f"{sample.number}.{key}", tensor) for key, tensor in tensors.items()]
    named.sort(key=lambda each: -each[1].dtype.itemsize)  # so that each is aligned, for a reader that maps the file
    episode = describe_fully(tree) | {"samples": list(map(_describe, samples))}
    return _file(_header(dict(named), episode), [tensor for _, tensor in named])


def _describe(sample: Sample) -> dict[str, Any]:
    """A turn is described once, or the header would grow with the square of their number."""
    shared = None if sample.base is None else {"sample": sample.base.number, "turns": sample.shared}
    return {"turns": describe_turns(sample.own, sample.start), **describe_sample(sample), "shared": shared}


def _file(header: bytes, tensors: list[_Tensor]) -> Iterator[bytes]:
    yield len(header).to_bytes(8, "little") + header
    for tensor in tensors:
        yield from tensor.pieces()


def _header(tensors: dict[str, _Tensor], episode: dict[str, Any]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"episode": encode(episode).decode()}}
    offset = 0
    for name, tensor in tensors.items():
        dtype, end = tensor.dtype, offset + math.prod(tensor.shape) * tensor.dtype.itemsize
        spelled = f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        header[name] = {"dtype": spelled, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    encoded = encode(header)
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > _HEADER_BYTES:
        raise bad_request("format", f"safetensors would not load a header of {len(encoded):,} bytes: ask for json")
    return encoded


def _columns_of(sample: Sample) -> dict[str, _Tensor]:
    tensors = {
        "input_ids": _Tensor(np.dtype(np.int64), (len(sample),), lambda: [sample.input_ids()]),
        "loss_mask": _spread(sample, np.uint8, lambda turn: np.ones(len(turn.sampled), np.uint8)),
    }
    for name in sample.own[0].columns:
        tensors |= _column(sample, name)
    return tensors


def _column(sample: Sample, name: str) -> dict[str, _Tensor]:
    column, row, first = SAMPLE_COLUMNS[name], sample.row_shape(name), sample.own[0].columns[name]
    if column.covers_prompt:  # these are many, so they stay in their smallest type
        dtype = np.result_type(*{part.dtype for part in sample.parts(name)})
        return {name: _Tensor(dtype, (len(sample), *row), lambda: sample.parts(name))}
    if isinstance(first, Ragged):
        values = _joined(column.dtype, [turn.columns[name].values for turn in sample.own])
        return {name: values, f"{name}_sizes": _spread(sample, np.int32, lambda turn: turn.columns[name].sizes)}
    if isinstance(first, np.ndarray):
        return {name: _spread(sample, column.dtype, lambda turn: turn.columns[name], row)}
    return {name: _spread(sample, column.dtype, lambda turn: list(turn.column(name)), row)}


def _spread(sample: Sample, dtype: DTypeLike, rows: Callable[[SampleTurn], Rows], row: tuple[int, ...] = ()) -> _Tensor:
    """With zeros where the loss is 0."""

    def parts() -> Iterator[Rows]:
        for gap, turn in sample.trained():
            yield np.broadcast_to(0, (gap, *row))
            yield rows(turn)

    return _Tensor(np.dtype(dtype), (len(sample), *row), parts)


def _images_of(sample: Sample) -> dict[str, _Tensor]:
    images = sample.images()
    if not images:
        return {}
    tensors = {"image_tokens": _joined(np.int64, [np.array([(each.start, each.end) for each in images])])}
    for number, image in enumerate(images):
        tensors[f"images.{number}"] = _joined(np.uint8, [np.frombuffer(image.data, np.uint8)])
    return tensors


def _joined(dtype: DTypeLike, parts: list[NDArray[Any]]) -> _Tensor:
    return _Tensor(np.dtype(dtype), (sum(map(len, parts)), *parts[0].shape[1:]), lambda: parts)
