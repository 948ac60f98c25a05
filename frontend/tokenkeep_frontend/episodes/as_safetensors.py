"""An episode in the safetensors format. Its own library would need the whole file in memory, and stall the worker."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.json import encode
from numpy.typing import DTypeLike, NDArray

from .as_json import describe
from .records import Columns, StoredTurn
from .samples import Sample, samples_of
from .tree import Tree

Part = Sequence[Any] | NDArray[Any]

_NUMBERS_AT_ONCE = 1 << 15


@dataclass
class _Tensor:
    dtype: np.dtype[Any]
    parts: Sequence[Part]
    """Of its rows. Samples share them, so nothing is joined."""
    row: tuple[int, ...] = ()
    """The shape of one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.parts)), *self.row

    def pieces(self) -> Iterator[bytes]:
        rows = max(1, _NUMBERS_AT_ONCE // math.prod(self.row))
        for part in self.parts:
            for start in range(0, len(part), rows):
                yield np.asarray(part[start : start + rows], self.dtype.newbyteorder("<")).tobytes()


def episode_as_safetensors(tree: Tree) -> Iterator[bytes]:
    """The store is read at once. The tensors of sample N are named `N.key`."""
    samples, columns = samples_of(tree), tree.episode.settings.columns
    named = [
        (f"{number}.{key}", tensor)
        for number, sample in enumerate(samples)
        for key, tensor in _tensors_of(sample, columns).items()
    ]
    named.sort(key=lambda each: -each[1].dtype.itemsize)  # so that each is aligned, for a reader that maps the file
    rest = [{"turns": sample.turns(), "branch": sample.branch} for sample in samples]
    return _file(_header(dict(named), describe(tree.episode) | {"samples": rest}), [tensor for _, tensor in named])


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
    return encoded + b" " * (-len(encoded) % 8)


def _tensors_of(sample: Sample, columns: Columns) -> dict[str, _Tensor]:
    def column(dtype: DTypeLike, of_turn: Callable[[StoredTurn], Part], row: tuple[int, ...] = ()) -> _Tensor:
        parts = [part for gap, turn in sample.trained() for part in (np.broadcast_to(0, (gap, *row)), of_turn(turn))]
        return _Tensor(np.dtype(dtype), parts, row)

    ids = [part for turn in sample.path for part in (turn.tokens.added, turn.tokens.ids)]
    tensors = {
        "input_ids": _Tensor(np.dtype(np.int64), ids),
        "loss_mask": column(np.uint8, lambda turn: np.broadcast_to(1, len(turn.tokens.ids))),
        "logprobs": column(np.float64, lambda turn: turn.tokens.logprobs),
    }
    if width := columns.top_logprobs:
        tensors["top_token_ids"] = column(np.int32, lambda turn: list(turn.tokens.top_ids(width)), (width,))
        tensors["top_logprobs"] = column(np.float64, lambda turn: list(turn.tokens.top_logprobs(width)), (width,))
    if columns.routed_experts:
        parts = sample.experts()
        tensors["routed_experts"] = _Tensor(np.result_type(*{part.dtype for part in parts}), parts, parts[0].shape[1:])
    if columns.sampling_mask:
        tensors["sampling_mask"] = _Tensor(np.dtype(np.int32), [turn.arrays.masks for _, turn in sample.trained()])
        tensors["sampling_mask_sizes"] = column(np.int32, lambda turn: turn.arrays.mask_sizes)
        tensors["sampling_logprobs"] = column(np.float64, lambda turn: turn.arrays.mask_logprobs)
    if images := sample.images():
        tensors["image_tokens"] = _Tensor(np.dtype(np.int64), [[(each.start, each.end) for each in images]], (2,))
        for number, image in enumerate(images):
            tensors[f"images.{number}"] = _Tensor(np.dtype(np.uint8), [np.frombuffer(image.data, np.uint8)])
    return tensors
