"""A finished conversation as a row. `datasets` needs every row to have the same keys and types, and so no nulls."""

from typing import Any

import numpy as np

from ..api.chat.reply import tool_calls
from ..api.extras import tokenkeep_object
from ..core.messages import Message
from ..core.sample import SAMPLE_COLUMNS, Sample, SampleTurn, top_columns, with_ranges
from ..engines.base import Fetch
from ..generation.turn import Turn
from .dialogue import Dialogue
from .files import FORMAT
from .layouts.columns import as_text
from .reading.source import DatasetSource
from .schema import MESSAGE_KEYS


def row_of(dialogue: Dialogue, source: DatasetSource, number: int, choice: int) -> dict[str, Any]:
    sample, last = _sample(dialogue), dialogue.turns[-1]
    ours = {"format": FORMAT, "sample": number, **tokenkeep_object(last.output.finish)}
    row = {
        "sample_id": source.sample_id(number),
        "input_ids": sample.input_ids().tolist(),
        "loss_mask": list(sample.loss_mask()),
        "output_ids": [token for turn in sample.own for token in turn.sampled.tolist()],
        "prompt_tokens": len(sample) - sample.trained_tokens(),
        "completion_tokens": sample.trained_tokens(),
        "finish_reason": last.output.finish.reason,
        "reasoning": last.output.reasoning,
        "content": last.output.content,
    }
    for name in sample.own[0].columns:
        if SAMPLE_COLUMNS[name].covers_prompt:
            row[name] = np.concatenate(sample.parts(name)).tolist()
        else:  # in a dataset, the other columns cover only `output_ids`
            row[name] = [value for turn in sample.own for value in turn.column(name)]
    row["tool_calls"] = as_text(tool_calls(last))
    turns = [
        {"tokens": [start, end], "finish_reason": turn.output.finish.reason, **tokenkeep_object(turn.output.finish)}
        for turn, (_, start, end) in zip(dialogue.turns, with_ranges(sample.own), strict=True)
    ]
    ours |= {"digest": source.digest(number), "turns": turns}
    if dialogue.end_message:
        ours["end_message"] = dialogue.end_message
    row |= {
        "labels": list(sample.labels()),
        **conversation_columns(dialogue),
        "choice": choice,
        "end_reason": dialogue.end_reason,
        "tokenkeep": as_text(ours),
    }
    return row | source.kept_of(number)


def conversation_columns(dialogue: Dialogue) -> dict[str, Any]:
    return {"conversations": list(map(_flat, dialogue.messages)), "tools": as_text(dialogue.tools)}


def _sample(dialogue: Dialogue) -> Sample:
    sample = Sample()
    for turn in dialogue.turns:
        sampled = SampleTurn(
            given=np.array(turn.prompt.ids[len(sample) :], np.uint32),
            sampled=np.array(turn.output.ids, np.uint32),
            columns=_columns(turn, dialogue.plan.ask.fetch),
        )
        sample.own.append(sampled)
    return sample


def _columns(turn: Turn, fetch: Fetch) -> dict[str, Any]:
    output = turn.output
    columns: dict[str, Any] = {"logprobs": np.array(output.logprobs, np.float64)} if fetch.logprobs else {}
    columns |= top_columns(output.alternatives, fetch.alternatives)
    for column in fetch.columns:
        columns |= column.from_arrays(column.to_arrays(output), len(output.ids))
    if turn.report.routed_experts:
        columns["routed_experts"] = turn.report.routed_experts.rows
    return columns


def _flat(message: Message) -> dict[str, str]:
    fields = message.as_chat()
    return {key: as_text(fields.get(key, "")) for key in MESSAGE_KEYS}
