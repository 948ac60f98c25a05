"""Samples as rows with the same keys and types throughout, as `datasets` needs them."""

from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

from ..core.sample import SAMPLE_COLUMNS, Sample
from ..pacing.pieces import Encoded, encode_document, long_array
from .as_json import columns_of, describe_turns
from .limits import limit_of
from .records import Episode
from .samples import samples_of
from .store import Store
from .tree import Tree

FORMAT = 1


def rows_of(store: Store, episodes: list[Episode]) -> Iterator[Encoded]:
    """Each row is a line of JSON. An episode that is removed meanwhile is left out."""
    with_images = store.with_images()
    keys_by_episode = {each.key: _optional_keys(each, has_images=each.key in with_images) for each in episodes}
    all_keys = sorted({key for keys in keys_by_episode.values() for key in keys})
    # `datasets` takes a column's type from the first rows, so those with nulls or empty lists go last.
    ordered = sorted(episodes, key=lambda each: (each.reward is None, -len(keys_by_episode[each.key])))
    for episode in ordered:
        tree = store.tree(episode.id)
        if tree is None or tree.episode.key != episode.key:  # a new episode may have taken its ID
            continue
        for sample in samples_of(tree):
            row = _row(tree, sample)
            yield encode_document(row | {key: [] for key in all_keys if key not in row}, after=b"\n")


def _optional_keys(episode: Episode, *, has_images: bool) -> list[str]:
    columns = episode.settings.columns
    keys = [name for name, column in SAMPLE_COLUMNS.items() if getattr(columns, column.setting, False)]
    return [*keys, "images", "image_tokens"] if has_images else keys


def _row(tree: Tree, sample: Sample) -> dict[str, Any]:
    episode, trained, turns = tree.episode, sample.trained_tokens(), describe_turns(sample.turns())
    notes = {"format": FORMAT, "turns": turns, "branch": sample.branch, "errors": tree.errors}
    return {
        "sample_id": f"{episode.id}/{sample.number}",
        "episode_id": episode.id,
        "status": episode.status,
        "group": episode.settings.group or "",
        "reward": episode.reward,
        "rewards": encode(episode.rewards).decode(),
        "limit": limit_of(episode) or "",
        "role": sample.role,
        "agent": sample.agent or "",
        **columns_of(sample),
        "labels": long_array(sample.labels()),
        "prompt_tokens": len(sample) - trained,
        "completion_tokens": trained,
        "finish_reason": turns[-1]["finish_reason"],
        "metadata": encode(episode.metadata).decode(),
        "tokenkeep": encode(notes).decode(),
    }
