"""An episode and its samples in JSON. The work is done as the pieces are taken."""

from typing import Any

from ..core.sample import Sample, SampleTurn, shifted, with_ranges
from ..pacing.pieces import Encoded, array_of, as_base64, encode_document, long_array
from .limits import limit_of
from .records import Episode
from .samples import samples_of
from .tree import Tree


def describe(episode: Episode) -> dict[str, Any]:
    return {
        "id": episode.id,
        "status": episode.status,
        "group": episode.settings.group,
        "reward": episode.reward,
        "rewards": episode.rewards,
        "limit": limit_of(episode),
        "metadata": episode.metadata,
    }


def describe_fully(tree: Tree) -> dict[str, Any]:
    return describe(tree.episode) | {"settings": tree.episode.settings, "errors": tree.errors}


def describe_sample(sample: Sample) -> dict[str, Any]:
    return {"role": sample.role, "agent": sample.agent, "branch": sample.branch}


def describe_turns(turns: list[SampleTurn], first_token: int = 0) -> list[dict[str, Any]]:
    """Token ranges count in the sample, in which the turns begin at `first_token`."""
    return [
        {
            "tokens": [start, end],
            "finish_reason": turn.finish_reason,
            "sampling": turn.sampling,
            "warnings": turn.warnings,
            "spans": turn.spans and shifted(turn.spans, start),
            "weight_versions": [
                {"version": each.version, "tokens": [start + position for position in each.tokens]}
                for each in turn.weight_versions
            ],
        }
        for turn, start, end in with_ranges(turns, first_token)
    ]


def episode_as_json(tree: Tree) -> Encoded:
    def encode(sample: Sample) -> Encoded:
        turns = describe_turns(sample.turns())
        return encode_document(columns_of(sample) | {"turns": turns} | describe_sample(sample))

    samples = array_of(map(encode, samples_of(tree)))
    return encode_document(describe_fully(tree) | {"samples": samples})


def columns_of(sample: Sample) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "input_ids": long_array(sample.input_ids().data),
        "loss_mask": long_array(sample.loss_mask()),
    }
    for name in sample.own[0].columns:
        fields[name] = long_array(sample.column(name), *sample.row_shape(name)[:1])
    if images := sample.images():
        fields["images"] = [as_base64([each.data], prefix=f"data:{each.media_type};base64,") for each in images]
        fields["image_tokens"] = [(each.start, each.end) for each in images]
    return fields
