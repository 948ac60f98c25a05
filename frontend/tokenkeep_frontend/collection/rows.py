"""A finished conversation as a row. `datasets` needs every row to have the same keys and types, and so no nulls."""

from typing import Any

import numpy as np
from msgspec.json import encode

from ..api.chat import tool_calls
from ..api.tokenkeep_object import tokenkeep_object
from ..engines.base import MASK, MASK_LOGPROBS, Fetch
from ..model.messages import Message
from ..turns.turn import Turn
from .dialogue import Dialogue
from .layouts.columns import as_text
from .reading.source import Source
from .schema import MESSAGE_KEYS

NO_LOSS = -100
"""The label that PyTorch's loss skips."""


def row_of(dialogue: Dialogue, source: Source, sample: int, choice: int, format: int) -> dict[str, Any]:
    turns, last = dialogue.turns, dialogue.turns[-1]
    input_ids = last.prompt.ids + last.output.ids
    output_ids = [token for turn in turns for token in turn.output.ids]
    loss_mask: list[int] = []
    for turn in turns:
        loss_mask += [0] * (turn.prompt.length - len(loss_mask)) + [1] * len(turn.output.ids)
    ours = {"format": format, "sample": sample, **tokenkeep_object(last.output.finish)}
    row = {
        "sample_id": source.sample_id(sample),
        "input_ids": input_ids,
        "loss_mask": loss_mask,
        "output_ids": output_ids,
        "prompt_tokens": len(input_ids) - len(output_ids),
        "completion_tokens": len(output_ids),
        "finish_reason": last.output.finish.reason,
        "reasoning": last.output.reasoning,
        "content": last.output.content,
        **_fetched(turns, dialogue.plan.ask.fetch),
        "tool_calls": encode(tool_calls(last)).decode(),
    }
    if format == 1:
        return row | {"tokenkeep": encode(ours).decode()}
    ours |= {"digest": source.digest(sample), "turns": list(map(_described, turns))}
    if dialogue.end_message:
        ours["end_message"] = dialogue.end_message
    row |= {
        "labels": [token if has_loss else NO_LOSS for token, has_loss in zip(input_ids, loss_mask, strict=True)],
        "conversations": list(map(_flat, dialogue.messages)),
        "tools": encode(dialogue.tools).decode(),
        "choice": choice,
        "end_reason": dialogue.end_reason,
        "tokenkeep": encode(ours).decode(),
    }
    return row | source.kept_of(sample)


def _fetched(turns: list[Turn], fetch: Fetch) -> dict[str, Any]:
    outputs = [turn.output for turn in turns]
    columns: dict[str, Any] = {}
    if fetch.logprobs:
        columns["logprobs"] = [logprob for output in outputs for logprob in output.logprobs]
    if fetch.alternatives:
        positions = [pairs for output in outputs for pairs in output.alternatives]
        columns["top_token_ids"] = [[token for _, token in pairs] for pairs in positions]
        columns["top_logprobs"] = [[logprob for logprob, _ in pairs] for pairs in positions]
    if fetch.mask:
        columns["sampling_mask"] = [list(mask) for output in outputs for mask in output.columns.get(MASK, ())]
        columns["sampling_logprobs"] = [each for output in outputs for each in output.columns.get(MASK_LOGPROBS, ())]
    if fetch.experts_start is not None:
        parts = [turn.report.routed_experts.rows for turn in turns if turn.report.routed_experts]
        # The last token went through no experts, and its row is zeros.
        missing = turns[-1].prompt.length + len(outputs[-1].ids) - sum(map(len, parts))
        columns["routed_experts"] = np.concatenate([*parts, np.zeros((missing, *parts[0].shape[1:]), int)]).tolist()
    return columns


def _described(turn: Turn) -> dict[str, Any]:
    start, finish = turn.prompt.length, turn.output.finish
    return {"tokens": [start, start + len(turn.output.ids)], "finish_reason": finish.reason, **tokenkeep_object(finish)}


def _flat(message: Message) -> dict[str, str]:
    return {key: as_text(message.get(key, "")) for key in MESSAGE_KEYS}
