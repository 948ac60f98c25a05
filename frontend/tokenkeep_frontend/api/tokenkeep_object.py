"""What we add to every dialect's reply, and to a dataset's rows."""

from typing import Any

from tokenkeep import Finish

from ..generation.plan import Plan
from ..generation.turn import Report, Turn
from ..pacing.pieces import long_array
from .entries import entries_for
from .extras import prompt_logprobs_field, prompt_meta, sglext_field, token_meta
from .fields import View


def tokenkeep_object(finish: Finish) -> dict[str, Any]:
    spans = {} if finish.spans is None else {"spans": finish.spans}
    fields = {**spans, "stop": finish.stop, "weight_versions": finish.weight_versions, "warnings": finish.warnings}
    return fields | {"resumed_tokens": finish.resumed_tokens} if finish.resumed_tokens else fields


def tokenkeep_field(finish: Finish, report: Report, *, asked: bool) -> dict[str, Any]:
    """Warnings come even unasked, and so does the shape without which experts cannot be read."""
    fields = tokenkeep_object(finish) if asked else {}
    if finish.warnings:
        fields["warnings"] = finish.warnings
    if report.routed_experts:
        fields["routed_experts_shape"] = report.routed_experts.rows.shape
    return {"tokenkeep": fields} if fields else {}


def token_fields(plan: Plan, turn: Turn, view: View, *, with_logprobs: bool) -> dict[str, Any]:
    """For the top level of a reply that has no `choices`."""
    fields = tokenkeep_field(turn.output.finish, turn.report, asked=view.token_ids)
    fields |= prompt_logprobs_field(plan, 0, turn.report, view.prompt_logprobs) | sglext_field([turn])
    meta = prompt_meta(plan, 0, turn.report, with_logprobs=view.input_logprobs)
    if meta := meta | token_meta(plan.ask.fetch, turn.output, turn.output.finish.tokens):
        fields["meta_info"] = meta
    if view.prompt_ids:
        fields["prompt_token_ids"] = long_array(turn.prompt.ids)
    if view.token_ids:
        fields["token_ids"] = long_array(turn.output.ids)
    if with_logprobs:
        fields["logprobs"] = entries_for(plan.vocabulary, by_id=view.names_by_id).array(turn.output)
    return fields
