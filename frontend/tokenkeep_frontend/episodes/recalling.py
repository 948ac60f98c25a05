"""Requests that refer to a stored turn: a retry, and a response that names the previous one."""

from collections.abc import Mapping

from msgspec.structs import replace

from tokenkeep import Step

from ..engines.base import Engine
from ..engines.recorded import StepsEngine
from ..errors import ApiError
from ..model.messages import Message
from ..model.model import Model
from ..turns.ask import Ask
from ..turns.plan import Plan
from ..turns.planning import make_plan
from .continuing import conversation_of
from .digests import digest_of
from .records import Origin, StoredTurn
from .tree import Tree


class RetryMarks:
    def __init__(self, headers: Mapping[bytes, bytes]) -> None:
        key = headers.get(b"idempotency-key")
        self.key = digest_of(key) if key else b""
        count = headers.get(b"x-stainless-retry-count", b"")
        self._is_counted = count.isdigit() and bool(count.strip(b"0"))

    def __bool__(self) -> bool:
        return bool(self.key) or self._is_counted

    def point_to(self, origin: Origin) -> bool:
        if self.key and origin.idempotency_key:
            return self.key == origin.idempotency_key
        return self._is_counted


def first_reply(tree: Tree, body: bytes, marks: RetryMarks) -> list[StoredTurn]:
    """The choices of the request that this one retries, if its reply was complete."""
    origins = {key: origin for key, origin in tree.origins(body).items() if marks.point_to(origin)}
    latest = origins[max(origins)].id if origins else None
    turns = [tree.turn(key) for key, origin in origins.items() if origin.id == latest]
    return [] if any(turn.outcome.finish_reason == "abort" for turn in turns) else turns


def repeat(tree: Tree, model: Model, ask: Ask, turns: list[StoredTurn]) -> tuple[Plan, Engine]:
    """The same tokens under the same IDs give the same reply, since reading them is chunk-blind."""
    first = turns[0]
    prompt = tree.tokens_through(first.node.parent).tolist() + first.tokens.added
    ask = replace(ask, source=replace(conversation_of(ask), prompt_ids=prompt))
    plan = make_plan(model, ask, first.origin.id, first.origin.created)
    return plan, StepsEngine(lambda choice: [_step(turns[choice])])


def previous_messages(tree: Tree, response_id: str) -> tuple[int, list[Message]]:
    """That response's turn, and the messages through its reply, without its `instructions`."""
    for key, origin in tree.origins().items():
        if f"resp_{origin.id}" == response_id:
            return key, tree.messages_through(key)[1 if origin.has_instructions else 0 :]
    raise no_such_response()


def no_such_response() -> ApiError:
    problem = "previous_response_id: this episode has no such response"
    return ApiError(400, "previous_response_not_found", problem, "previous_response_id")


def _step(turn: StoredTurn) -> Step:
    tokens, outcome = turn.tokens, turn.outcome
    return Step(
        tokens.ids,
        tokens.logprobs,
        tokens.alternatives,
        finish="stop" if outcome.ends_on_token else "length",  # a stop string is found again
        weight_versions=[(start, version) for version, start, _ in outcome.weight_versions],
        meta={"cached_tokens": outcome.cached_tokens},
    )
