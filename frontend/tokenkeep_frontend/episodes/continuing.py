"""One request in an episode: the plan that continues the right turn, and what is stored of its own."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from ..core.conversation import Conversation, Past
from ..core.messages import TOKEN_KEYS, Message
from ..core.packed import pack
from ..engines.base import Fetch, Sampling
from ..errors import bad_request
from ..model.images import ImageSpan
from ..model.model import Model
from ..prompt.extending import NoEndOfTurn
from ..prompt.images import PadsMismatch
from ..turns.ask import Ask
from ..turns.plan import Plan
from ..turns.planning import make_plan
from ..turns.turn import Turn
from .arrays import arrays_of
from .call_ids import as_sampled, written_ids
from .digests import digest_of, signs_of, with_reasoning_apart
from .images import with_image_references
from .matching import Match, Matcher
from .records import Answer, Branch, Columns, Episode, Origin, Outcome, Place, StoredPrompt, Tokens
from .store import Store, check_vocabulary
from .tree import NewTurn, NewTurns, compressed

Result = TypeVar("Result")

Echo = Callable[[str, str], str]
"""From a call's name and arguments, the arguments that its dialect reads when the harness sends it back."""


def in_episode(ask: Ask, episode: Episode) -> Ask:
    """Fetches logprobs, and asks the router for the engine that has the episode's earlier turns cached."""
    alternatives = max(ask.fetch.alternatives, episode.settings.columns.top_logprobs)
    return replace(
        ask,
        fetch=replace(ask.fetch, logprobs=True, alternatives=alternatives),
        routing=[replace(each, routing_key=each.routing_key or episode.id) for each in ask.routing],
        lowers_max_tokens=True,
    )


def with_columns(fetch: Fetch, columns: Columns, experts_start: int = 0) -> Fetch:
    """What the trainer keeps, beside what the harness asked for."""
    if columns.sampling_mask:
        fetch = replace(fetch, mask=fetch.mask or "selected")
    if columns.routed_experts:
        asked = experts_start if fetch.experts_start is None else fetch.experts_start
        fetch = replace(fetch, experts_start=min(asked, experts_start))
    return fetch


def conversation_of(ask: Ask) -> Conversation:
    """Tokens from the client could not be told from those that were sampled."""
    conversation = ask.source
    assert isinstance(conversation, Conversation)
    given = {
        "input_ids": conversation.prompt_ids is not None,
        "required_prefix_token_ids": conversation.prefix_ids,
        "resume_token_ids": ask.resume_ids,
    }
    for index, message in enumerate(conversation.messages):
        for key in message.keys() & TOKEN_KEYS:
            given[f"messages[{index}].{key}"] = message[key]
    for name, value in given.items():
        if value:
            raise bad_request(name, "an episode keeps the tokens itself: send the messages alone")
    return conversation


class Continuation:
    def __init__(self, store: Store, episode: Episode | None, model: Model, ask: Ask, named: int | None) -> None:
        """Without an episode, nothing is continued. `named` is the key of a turn that the request names."""
        self._model = model
        self._ask = ask
        self._given = conversation_of(ask)
        self._matcher = Matcher(model, self._given, named)
        self._match, self._past = Match(), pack([])
        self._columns = episode.settings.columns if episode else Columns()
        self._experts_start = 0
        """The first token that has no row of experts in the store."""
        self._images: list[ImageSpan] = []
        """Those that the plan adds to the parent's tokens."""
        if episode:
            check_vocabulary(episode, model.vocabulary)
            with store.continuing(episode) as tree:
                self._match = self._matcher.match(tree)
                self._past = tree.tokens_through(self._parent_key)
                if self._columns.routed_experts:
                    self._experts_start = tree.expert_rows_through(self._parent_key)
        parent = self._match.parent
        self._began = max(time.time_ns(), parent.origin.began + 1 if parent else 0)  # clocks can be set back

    def made(self, make: Callable[[Conversation], Result]) -> Result:
        """What `make` gives for the conversation that extends the parent's tokens."""
        if not self._match.parent:
            return make(self._given)
        messages = as_sampled(self._given.messages, self._match.message, self._match.parent.answer.written_ids)
        try:
            return make(replace(self._given, messages=messages, past=Past(self._match.message, self._past)))
        except (NoEndOfTurn, PadsMismatch):  # a branch is still on policy
            self._match, self._past = Match(cause=Branch("history_changed", self._match.message)), pack([])
            self._experts_start = 0
            return make(self._given)

    def plan(self, plan_id: str, created: int) -> Plan:
        def plan_for(source: Conversation) -> Plan:
            fetch = with_columns(self._ask.fetch, self._columns, self._experts_start)
            return make_plan(self._model, replace(self._ask, source=source, fetch=fetch), plan_id, created)

        plan = self.made(plan_for)
        self._images = [span for span in plan.prompts[0].images if span.start >= len(self._past)]
        return plan

    def new_turns(self, plan: Plan, turns: list[Turn], echo: Echo, has_instructions: bool) -> NewTurns:
        packed, matcher, first = plan.prompts[0].packed, self._matcher, self._match.message + 1
        if packed[: len(self._past)] != self._past:
            raise AssertionError("a prompt does not extend its parent's tokens")
        origin = Origin(
            id=plan.id,
            created=plan.created,
            began=self._began,
            variables=self._given.variables,
            has_instructions=has_instructions,
        )
        parent, history = self._parent_key, matcher.history[first:]
        added = np.asarray(packed[len(self._past) :])
        return NewTurns(
            origin=origin,
            place=Place(parent=parent, tools=matcher.tools, first=first, history=history, cause=self._match.cause),
            prompt=StoredPrompt(parent=parent, added=added, sampling=_as_sent(plan.sampling)),
            messages=compressed(with_image_references(self._given)[first:]),
            images=self._images,
            turns=[self._new_turn(turn, plan.seeds[turn.choice], echo) for turn in turns],
        )

    @property
    def _parent_key(self) -> int | None:
        return self._match.parent.key if self._match.parent else None

    def _new_turn(self, turn: Turn, seed: int | None, echo: Echo) -> NewTurn:
        output, reply = turn.output, _reply(turn, echo)
        tokens = Tokens(
            ids=np.array(output.ids, np.uint32),
            logprobs=np.array(output.logprobs, np.float64),
            alternatives=list(map(list, output.alternatives)),
        )
        return NewTurn(
            answer=self._answer(turn, with_reasoning_apart(reply, self._model)),
            outcome=_outcome(turn, seed),
            tokens=tokens,
            arrays=arrays_of(turn, self._columns, self._experts_start),
            message=compressed(reply),
        )

    def _answer(self, turn: Turn, reply: Message) -> Answer:
        raw = self._model.vocabulary.join(turn.output.ids) if turn.output.calls else b""
        return Answer(
            digest=self._matcher.digest_with(reply),
            signs=signs_of([*self._matcher.messages, reply]),
            reasoned=bool(reply.get("reasoning_content", "").strip()),
            cut_texts=self._cut_texts(turn, reply["content"]),
            written_ids=written_ids(self._model.format.calls, raw, turn.output.finish),
        )

    def _cut_texts(self, turn: Turn, text: str) -> list[bytes]:
        """Not if the cut is in reasoning, a call or a character: text alone cannot say that those are to go on."""
        if turn.output.finish.reason != "length" or turn.output.calls or not text.strip() or text.endswith("\ufffd"):
            return []
        if self._given.continue_final_message:
            text = self._matcher.messages[-1]["content"] + text
        return [digest_of(text), digest_of(text.rstrip())]  # Anthropic's API takes no white space at the end


def _reply(turn: Turn, echo: Echo) -> Message:
    """As `clean_messages` will have it."""
    output = turn.output
    message: Message = {"role": "assistant", "content": output.content, "reasoning_content": output.reasoning}
    for call_id, call in zip(turn.call_ids, output.calls, strict=True):
        function = {"name": call.name, "arguments": echo(call.name, call.arguments) or "{}"}
        message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
    return message


def _as_sent(sampling: Sampling) -> dict[str, Any]:
    """The values that the engine got. Each choice has a seed of its own."""
    others = {
        "logit_bias": sampling.logit_bias,
        "min_tokens": sampling.min_tokens,
        "ignore_eos": sampling.ignore_eos,
        "stop_token_ids": sampling.stop_token_ids,
    }
    return {
        **sampling.distribution(),
        **{name: value for name, value in others.items() if value},
        "max_tokens": sampling.max_tokens,
        "grammar": sampling.grammar is not None,
    }


def _outcome(turn: Turn, seed: int | None) -> Outcome:
    finish = turn.output.finish
    spans = [(str(span.kind), *span.tokens, *span.bytes, span.index) for span in finish.spans or ()]
    return Outcome(
        finish_reason=finish.reason,
        ends_on_token=finish.stop is not None and finish.stop.kind != "string",
        warnings=[(warning.code, warning.message) for warning in finish.warnings],
        spans=None if finish.spans is None else spans,
        weight_versions=[(each.version, *each.tokens) for each in finish.weight_versions],
        cached_tokens=turn.report.cached_tokens,
        seed=seed,
    )
