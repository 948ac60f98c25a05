"""What is stored of the turns that a request made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenkeep import CallPart

from ..core.messages import Assistant, ToolCall
from ..core.sample import Arrays
from ..engines.base import Sampling
from ..generation.turn import Turn
from .records import Columns, Outcome, Tokens

Echo = Callable[[str, str], str]
"""From a call's name and arguments, the arguments that its dialect reads when the harness sends it back."""


def reply_of(turn: Turn, echo: Echo = lambda name, arguments: arguments) -> Assistant:
    """The turn's reply, as it will be read when the harness sends it back."""
    calls = tuple(
        ToolCall(call_id, call.name, echo(call.name, call.arguments) or "{}")
        for call_id, call in zip(turn.call_ids, turn.output.calls, strict=True)
    )
    return Assistant(text=turn.output.content, reasoning=turn.output.reasoning, calls=calls)


def tokens_of(turn: Turn) -> Tokens:
    return Tokens(
        ids=np.array(turn.output.ids, np.uint32),
        logprobs=np.array(turn.output.logprobs, np.float64),
        alternatives=list(map(list, turn.output.alternatives)),
    )


def arrays_of(turn: Turn, columns: Columns, experts_start: int) -> Arrays:
    """Only what the trainer keeps: the harness may have asked for more."""
    arrays: Arrays = {}
    if columns.routed_experts and turn.report.routed_experts:
        arrays["experts"] = turn.report.routed_experts.since(experts_start).rows
    for column in columns.for_each_token():
        arrays |= column.to_arrays(turn.output)
    return arrays


def as_sent(sampling: Sampling) -> dict[str, Any]:
    """The values that the engine got. Each choice has a seed of its own."""
    return sampling.given() | {"max_tokens": sampling.max_tokens, "grammar": sampling.grammar is not None}


def outcome_of(turn: Turn, seed: int | None) -> Outcome:
    finish = turn.output.finish
    spans = [(str(span.kind), *span.tokens, *span.bytes, span.index) for span in finish.spans or ()]
    return Outcome(
        finish_reason=finish.reason,
        ends_on_token=finish.stop is not None and finish.stop.kind != "string",
        warnings=[(warning.code, warning.message) for warning in finish.warnings],
        spans=None if finish.spans is None else spans,
        parts=_parts_of(turn),
        weight_versions=[(each.version, *each.tokens) for each in finish.weight_versions],
        cached_tokens=turn.report.cached_tokens,
        seed=seed,
    )


def _parts_of(turn: Turn) -> list[tuple[str, int]]:
    parts: list[tuple[str, int]] = []
    for event in turn.events:
        if isinstance(event, CallPart):
            parts.append(("call", 0))
        elif parts and parts[-1][0] == event.kind:
            parts[-1] = event.kind, parts[-1][1] + len(event.text)
        else:
            parts.append((event.kind, len(event.text)))
    return parts
