"""Requests that refer to a stored turn: a retry, and a response that names the previous one."""

from msgspec.structs import replace

from tokenkeep import Step

from ..core.messages import Message
from ..engines.base import Engine
from ..engines.recorded import StepsEngine
from ..errors import ApiError
from ..model.model import Model
from ..turns.ask import Ask
from ..turns.plan import Plan
from ..turns.planning import make_plan
from .calls import Call
from .continuing import conversation_of
from .records import StoredTurn
from .store import already_answered
from .tree import Tree


def repeat(tree: Tree, model: Model, ask: Ask, call: Call, earlier: str) -> tuple[Plan, Engine] | None:
    """The reply to the earlier request, unless this call is to generate its own.

    The same tokens under the same IDs give the same reply, since reading them is chunk-blind.
    """
    if ask.fetch.has_extras:  # the store may not have those
        if call.idempotency_key:
            raise already_answered("the experts, masks or scores that the request asks for are not kept for a retry")
        return None
    turns = [turn for _, turn in sorted(tree.turns(earlier).items())]
    if not call.idempotency_key and any(turn.outcome.finish_reason == "abort" for turn in turns):
        return None
    origin, prompt = tree.replies_to(earlier)[0].origin, turns[0].prompt
    ids = tree.tokens_through(prompt.parent).tolist() + prompt.added.tolist()
    ask = replace(ask, source=replace(conversation_of(ask), prompt_ids=ids), allow_partial=True)
    return make_plan(model, ask, origin.id, origin.created), StepsEngine(lambda choice: [_step(turns[choice])])


def previous_messages(tree: Tree, response_id: str) -> tuple[int, list[Message]]:
    """That response's turn, and the messages through its reply, without its `instructions`."""
    turns = tree.replies_to(response_id.removeprefix("resp_")) if response_id.startswith("resp_") else []
    if not turns:
        raise no_such_response()
    return turns[0].key, tree.messages_through(turns[0].key)[1 if turns[0].origin.has_instructions else 0 :]


def no_such_response() -> ApiError:
    problem = "previous_response_id: this episode has no such response"
    return ApiError(400, "previous_response_not_found", problem, "previous_response_id")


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
