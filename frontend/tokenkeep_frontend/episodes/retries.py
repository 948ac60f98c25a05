"""The stored reply, for a call that asks for it again."""

from msgspec.structs import replace

from tokenkeep import Step
from tokenkeep.events import Notice, WarningCode

from ..core.conversation import Prefix
from ..engines.base import Engine
from ..engines.recorded import StepsEngine
from ..generation.ask import Ask
from ..generation.plan import Plan
from ..generation.planning import make_plan
from ..model.model import Model
from .records import Call, Episode, StoredTurn
from .store import Store, already_answered

_OF_MATCHING: tuple[WarningCode, ...] = ("unknown_call_id", "call_rewritten")
"""Matching a request to its parent gives these warnings. A retry is not matched, so it takes them from the store."""


def repeat(
    store: Store, episode: Episode, model: Model, ask: Ask, call: Call, earlier: str
) -> tuple[Plan, Engine] | None:
    """The reply to the earlier request, unless this call is to generate its own.

    Playing the stored tokens again gives the same reply, since parsing does not depend on how they are chunked.
    """
    if ask.fetch.has_extras:  # the store may not have those
        if call.idempotency_key:
            raise already_answered("the experts, masks or scores that the request asks for are not kept for a retry")
        return None
    turns = store.stored_replies(episode, earlier)
    if not call.idempotency_key and any(turn.outcome.finish_reason == "abort" for turn in turns):
        return None
    origin, prompt = store.replies_to(episode, earlier)[0].origin, turns[0].prompt
    ids = store.lineage(episode, prompt.parent).ids.tolist() if prompt.parent else []
    said = dict(turns[0].outcome.warnings)
    warnings = [*ask.conversation.warnings, *(Notice(code, said[code]) for code in _OF_MATCHING if code in said)]
    source = replace(ask.conversation, prefix=Prefix(ids + prompt.added.tolist(), None), warnings=warnings)
    ask = replace(ask, source=source, allow_partial=True)
    return make_plan(model, ask, origin.id, origin.created), StepsEngine(lambda choice: [_step(turns[choice])])


def _step(turn: StoredTurn) -> Step:
    tokens, outcome = turn.tokens, turn.outcome
    step = Step(
        tokens.ids.tolist(),
        tokens.logprobs.tolist(),
        tokens.alternatives,
        finish="stop" if outcome.ends_on_token else "length",  # a stop string is found again
        weight_versions=[(start, version) for version, start, _ in outcome.weight_versions],
        meta={"cached_tokens": outcome.cached_tokens},
    )
    return replace(step, finish="abort") if outcome.finish_reason == "abort" else step
