"""An episode and its samples in JSON. The store is read at once, and the rest is done as the pieces are taken."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from ..pacing.pieces import Base64, Encoded, LongArray, encode_document, long_array
from .records import Columns, Episode, StoredTurn
from .samples import Sample, samples_of
from .tree import Tree


def describe(episode: Episode) -> dict[str, Any]:
    return {"id": episode.id, "status": episode.status, "reward": episode.reward, "metadata": episode.metadata}


def describe_with_settings(episode: Episode) -> dict[str, Any]:
    return describe(episode) | {"settings": episode.settings}


def episode_as_json(tree: Tree) -> Encoded:
    columns = tree.episode.settings.columns

    def encode(sample: Sample) -> Encoded:
        return encode_document(columns_of(sample, columns) | {"turns": sample.turns(), "branch": sample.branch})

    samples = LongArray(map(encode, samples_of(tree)))
    return encode_document(describe_with_settings(tree.episode) | {"samples": samples})


def columns_of(sample: Sample, columns: Columns) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "input_ids": long_array(sample.input_ids()),
        "loss_mask": long_array(sample.loss_mask()),
        "logprobs": long_array(sample.logprobs()),
    }
    if width := columns.top_logprobs:
        fields["top_token_ids"] = long_array(sample.column(lambda turn: turn.tokens.top_ids(width), []), width)
        fields["top_logprobs"] = long_array(sample.column(lambda turn: turn.tokens.top_logprobs(width), []), width)
    if columns.routed_experts:
        parts = sample.experts()
        rows = map(np.ndarray.tolist, chain.from_iterable(parts))
        fields["routed_experts"] = long_array(rows, parts[0].shape[1])
    if columns.sampling_mask:
        widest = max(int(turn.arrays.mask_sizes.max(initial=0)) for turn in sample.own)
        fields["sampling_mask"] = long_array(sample.column(_masks, []), widest)
        fields["sampling_logprobs"] = long_array(sample.column(lambda turn: turn.arrays.mask_logprobs.tolist(), 0.0))
    if images := sample.images():
        fields["images"] = [Base64([each.data], prefix=f"data:{each.media_type};base64,") for each in images]
        fields["image_tokens"] = [(each.start, each.end) for each in images]
    return fields


def _masks(turn: StoredTurn) -> Iterator[list[int]]:
    start = 0
    for size in turn.arrays.mask_sizes.tolist():
        yield turn.arrays.masks[start : start + size].tolist()
        start += size
