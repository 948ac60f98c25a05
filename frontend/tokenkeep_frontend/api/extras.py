"""What trainers ask for beside logprobs: our own `tokenkeep` object, and the fields that SGLang and vLLM have."""

from collections.abc import Iterable
from itertools import chain, repeat, starmap
from typing import Any

from tokenkeep import Completion, Delta, Finish
from tokenkeep.events import Alternatives

from ..engines.base import Fetch
from ..engines.columns.token_scores import scored_ids, triples
from ..generation.plan import Plan
from ..generation.turn import Report, Turn
from ..pacing.pieces import long_array
from .entries import entries_for
from .fields import View


def experts_field(report: Report) -> dict[str, Any]:
    return {"routed_experts": report.routed_experts.for_reply()} if report.routed_experts else {}


def sglext_field(turns: list[Turn]) -> dict[str, Any]:
    """SGLang has the first choice's experts at the top level."""
    fields = experts_field(turns[0].report)
    return {"sglext": fields} if fields else {}


def token_meta(fetch: Fetch, tokens: Delta | Completion, total: int) -> dict[str, Any]:
    """The `meta_info` keys for these tokens. `total` is the choice's count of output tokens, these included."""
    columns = fetch.columns if tokens.ids and tokens.columns else ()
    return {key: value for column in columns for key, value in column.meta_info(tokens.columns, total).items()}


def prompt_meta(plan: Plan, choice: int, report: Report, *, with_logprobs: bool) -> dict[str, Any]:
    """The keys of `meta_info` for the prompt's scores. Each list begins at `logprob_start_len`, with no score."""
    fetch, meta = plan.ask.fetch, dict[str, Any]()
    ids = plan.prompt(choice).ids[fetch.scores_start :] if fetch.prompt_scores else []
    if not ids:
        return meta
    if with_logprobs:
        meta["input_token_logprobs"] = long_array(zip(chain([None], report.prompt_logprobs), ids, repeat(None)))
    if with_logprobs and fetch.prompt_alternatives:
        rows = chain([None], map(triples, report.prompt_alternatives))
        meta["input_top_logprobs"] = long_array(rows, fetch.prompt_alternatives)
    if token_ids := scored_ids(fetch):
        rows = chain([None], map(triples, report.prompt_token_scores))
        meta["input_token_ids_logprobs"] = long_array(rows, len(token_ids))
    return meta


def prompt_logprobs_field(plan: Plan, choice: int, report: Report, count: int | None) -> dict[str, Any]:
    """vLLM's `prompt_logprobs` field.

    Each prompt token is listed with the `count` likeliest tokens at its position, or is null if it was not scored.
    """
    if count is None or not plan.ask.fetch.prompt_scores:
        return {}
    ids, pieces = plan.prompt(choice).ids, plan.vocabulary.pieces
    unscored = len(ids) - len(report.prompt_logprobs)

    def entry(token: int, logprob: float, row: Alternatives) -> dict[int, Any]:
        # The engine gives no rank for a token outside the top ones.
        ranks = {other: rank for rank, (_, other) in enumerate(row, 1)}
        return {
            each: {"logprob": score, "rank": ranks.get(each), "decoded_token": pieces[each].decode(errors="replace")}
            for score, each in [(logprob, token), *row[:count]]
        }

    rows: Iterable[Alternatives] = report.prompt_alternatives or repeat(())
    entries = starmap(entry, zip(ids[unscored:], report.prompt_logprobs, rows, strict=False))
    return {"prompt_logprobs": long_array(chain(repeat(None, unscored), entries), 3 * count)}


def tokenkeep_object(finish: Finish) -> dict[str, Any]:
    spans = {} if finish.spans is None else {"spans": finish.spans}
    fields = {**spans, "stop": finish.stop, "weight_versions": finish.weight_versions, "warnings": finish.warnings}
    return fields | {"resumed_tokens": finish.resumed_tokens} if finish.resumed_tokens else fields


def tokenkeep_field(finish: Finish, report: Report, *, asked: bool) -> dict[str, Any]:
    """The reply's `tokenkeep` field. Even if it was not asked for, it has any warnings and the experts' shape."""
    fields = tokenkeep_object(finish) if asked else {}
    if finish.warnings:
        fields["warnings"] = finish.warnings
    if report.routed_experts:
        fields["routed_experts_shape"] = report.routed_experts.rows.shape
    return {"tokenkeep": fields} if fields else {}


def token_fields(plan: Plan, turn: Turn, view: View, *, with_logprobs: bool) -> dict[str, Any]:
    """The token fields for the top level of a reply that has no `choices`, as in Responses and Messages."""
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
