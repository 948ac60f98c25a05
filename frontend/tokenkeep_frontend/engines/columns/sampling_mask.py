"""The tokens that could have been sampled at each position, and the logprob with which the sampled one was."""

from array import array
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from msgspec.json import Decoder

from tokenkeep import Completion
from tokenkeep.columns import Columns

from ...core.sample import Arrays, Ragged, smallest
from ...errors import engine_fault
from ...pacing.pieces import long_array
from ..base import Column, ListFormat
from ..sglang.wire import TokenId, finite

MASK, MASK_LOGPROBS = "sampling_mask", "sampling_logprobs"  # recordings hold these names

_MASKS, _LOGPROBS = "output_token_sampling_mask", "output_token_sampling_logprobs"
_decode_masks = Decoder(list[list[TokenId]]).decode
_decode_mask_logprobs = Decoder(list[float | list[float | None] | None]).decode


def _masks(data: Any) -> list[Any]:
    return [array("I", mask) for mask in _decode_masks(data)]


def _mask_logprobs(data: Any) -> list[Any]:
    values = _decode_mask_logprobs(data)
    return [array("d", map(finite, each)) if isinstance(each, list) else finite(each) for each in values]


class SamplingMask(Column, frozen=True):
    lists: ClassVar = {_MASKS: ListFormat(b"],", _masks), _LOGPROBS: ListFormat(b"],", _mask_logprobs)}

    mode: Literal["selected", "support"] = "selected"
    """Whether a mask comes with the logprob of the sampled token, or with those of all in it."""

    def request_fields(self) -> dict[str, Any]:
        return {"return_sampling_mask": True, "sampling_logprobs_mode": self.mode}

    def read(self, ids: list[int], *lists: list[Any]) -> Columns:
        masks, logprobs = lists
        for token, mask, scores in zip(ids, masks, logprobs, strict=True):
            is_in_shape = isinstance(scores, float) if self.mode == "selected" else np.shape(scores) == (len(mask),)
            if token not in mask or not is_in_shape:
                raise engine_fault(f"sent a sampling mask that is not that of token {token}")
        return {MASK: masks, MASK_LOGPROBS: logprobs}

    def meta_info(self, columns: Columns, total: int) -> dict[str, Any]:
        widest = max(map(len, columns[MASK]))
        logprobs = (each if isinstance(each, float) else list(each) for each in columns[MASK_LOGPROBS])
        return {
            _MASKS: long_array(map(list, columns[MASK]), widest),
            _LOGPROBS: long_array(logprobs, widest),
            "output_token_sampling_mask_length": total,
        }

    def to_arrays(self, output: Completion) -> Arrays:
        if not output.ids:
            return {}
        masks, logprobs = output.columns[MASK], output.columns[MASK_LOGPROBS]
        return {
            "masks": smallest(np.concatenate([np.asarray(mask, np.int32) for mask in masks])),
            "mask_sizes": smallest(np.array([len(mask) for mask in masks], np.int32)),
            "mask_logprobs": np.array(list(map(_own_logprob, output.ids, masks, logprobs)), np.float64),
        }

    def from_arrays(self, arrays: Arrays, tokens: int) -> dict[str, Any]:
        empty = np.zeros(0, np.uint8)
        masks, sizes, logprobs = (arrays.get(name, empty) for name in ("masks", "mask_sizes", "mask_logprobs"))
        if not len(sizes) == len(logprobs) == tokens:
            raise KeyError(MASK)
        return {MASK: Ragged(masks, sizes), MASK_LOGPROBS: logprobs}


def _own_logprob(token: int, mask: Sequence[int], logprobs: float | Sequence[float]) -> float:
    return logprobs[mask.index(token)] if isinstance(logprobs, Sequence) else logprobs
