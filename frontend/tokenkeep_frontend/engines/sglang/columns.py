"""What an event has beside its tokens' logprobs: further columns, and the prompt's scores."""

from typing import Any

from msgspec import Raw

from ...errors import engine_fault
from ..base import Fetch, Job
from ..columns.token_scores import TokenScores
from .buffer import LISTS, Lists
from .wire import NULL, MetaInfo, finite


def output_columns(fetch: Fetch, info: MetaInfo, lists: Lists, ids: list[int]) -> dict[str, list[Any]]:
    """For the event's new tokens, whose values are the last of each list in every mode."""

    def newest(name: str) -> list[Any]:
        values = _list(name, info, lists)
        if len(values) < len(ids):
            raise engine_fault(f"omitted {name}")
        return values[-len(ids) :]

    return {name: values for column in fetch.columns for name, values in column.read(ids, newest).items()}


def prompt_scores(job: Job, info: MetaInfo, lists: Lists) -> dict[str, Any]:
    """The first token that is listed has no score, even if some come before it."""
    fetch, scored = job.fetch, _list("input_token_logprobs", info, lists)

    def rows(name: str) -> list[Any]:
        found = _list(name, info, lists)
        if len(found) != len(scored) or not all(found[1:]):
            raise engine_fault(f"omitted logprobs of the prompt: {name}")
        return found[1:]

    if not _are_the_prompts([token for _, token, _ in scored], job):
        raise engine_fault("omitted logprobs of the prompt")
    meta: dict[str, Any] = {"prompt_logprobs": [finite(score) for score, _, _ in scored[1:]]}
    if fetch.prompt_alternatives:
        meta["prompt_alternatives"] = [row.first(fetch.prompt_alternatives) for row in rows("input_top_logprobs")]
    if scores := fetch.column(TokenScores):
        meta["prompt_token_scores"] = scores.checked(rows("input_token_ids_logprobs"))
    return meta


def _are_the_prompts(listed: list[int], job: Job) -> bool:
    """The engine lists an image's pads under another ID."""
    ids = job.prompt.ids[: job.fetch.scores_start] + listed
    for _, start, end in job.prompt.images:
        ids[start:end] = job.prompt.ids[start : min(end, len(ids))]
    return ids == job.prompt.ids


def _list(name: str, info: MetaInfo, lists: Lists) -> list[Any]:
    raw: Raw = getattr(info, name)
    return lists.get(name) or ([] if raw == NULL else LISTS[name].decode(raw))
