"""An episode in the safetensors format. Its own library would need the whole file in memory, and stall the worker."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.json import encode
from numpy.typing import DTypeLike, NDArray

from ..core.sample import Sample, SampleTurn
from ..errors import bad_request
from .as_json import describe_turns, describe_with_settings
from .records import Columns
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
    """Of its rows. They are made when they are written, since all samples together may be far larger than the tree."""

    def pieces(self) -> Iterator[bytes]:
        rows = max(1, _NUMBERS_AT_ONCE // math.prod(self.shape[1:]))
        for part in self.parts():
            for start in range(0, len(part), rows):
                yield np.asarray(part[start : start + rows], self.dtype.newbyteorder("<")).tobytes()


def episode_as_safetensors(tree: Tree) -> Iterator[bytes]:
    """The tensors of sample N are named `N.key`."""
    samples, columns, has_images = samples_of(tree), tree.episode.settings.columns, tree.has_images
    named: list[tuple[str, _Tensor]] = []
    for sample in samples:
        tensors = _columns_of(sample, columns) | (_images_of(sample) if has_images else {})
        named += [(f"{sample.number}.{key}", tensor) for key, tensor in tensors.items()]
    named.sort(key=lambda each: -each[1].dtype.itemsize)  # so that each is aligned, for a reader that maps the file
    episode = describe_with_settings(tree.episode) | {"samples": list(map(_describe, samples))}
    return _file(_header(dict(named), episode), [tensor for _, tensor in named])


def _describe(sample: Sample) -> dict[str, Any]:
    """A turn is described once, or the header would grow with the square of their number."""
    shared = None if sample.base is None else {"sample": sample.base.number, "turns": sample.shared}
    return {"turns": describe_turns(sample.own, sample.start), "branch": sample.branch, "shared": shared}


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


def _columns_of(sample: Sample, columns: Columns) -> dict[str, _Tensor]:
    length = len(sample)

    def column(dtype: DTypeLike, of_turn: Callable[[SampleTurn], Rows], row: tuple[int, ...] = ()) -> _Tensor:
        def parts() -> Iterator[Rows]:
            for gap, turn in sample.trained():
                yield np.broadcast_to(0, (gap, *row))
                yield of_turn(turn)

        return _Tensor(np.dtype(dtype), (length, *row), parts)

    tensors = {
        "input_ids": _Tensor(np.dtype(np.int64), (length,), lambda: [sample.input_ids()]),
        "loss_mask": column(np.uint8, lambda turn: np.ones(len(turn.sampled), np.uint8)),
        "logprobs": column(np.float64, lambda turn: turn.columns["logprobs"]),
    }
    if width := columns.top_logprobs:
        tensors["top_token_ids"] = column(np.int32, lambda turn: list(turn.column("top_token_ids")), (width,))
        tensors["top_logprobs"] = column(np.float64, lambda turn: list(turn.column("top_logprobs")), (width,))
    if columns.routed_experts:
        experts = sample.experts()
        dtype = np.result_type(*{part.dtype for part in experts})
        tensors["routed_experts"] = _Tensor(dtype, (length, *experts[0].shape[1:]), sample.experts)
    if columns.sampling_mask:
        tensors["sampling_mask"] = _joined(np.int32, [turn.columns["sampling_mask"].values for turn in sample.own])
        tensors["sampling_mask_sizes"] = column(np.int32, lambda turn: turn.columns["sampling_mask"].sizes)
        tensors["sampling_logprobs"] = column(np.float64, lambda turn: turn.columns["sampling_logprobs"])
    return tensors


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
