"""Regenerates one sample's conversation turn by turn. It does no I/O: the caller runs `plan`, and then calls `add`."""

import hashlib
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ..api.chat import CHAT
from ..core.conversation import Prefix
from ..core.messages import Assistant, Message, ToolCall, ToolResult, User, calls_of
from ..core.pairing import pair_results
from ..episodes.call_ids import as_sampled, written_ids
from ..episodes.new_turns import reply_of
from ..errors import TOO_LONG, ApiError, bad_request
from ..generation.ask import Ask
from ..generation.plan import Plan
from ..generation.planning import make_plan
from ..generation.turn import Turn
from ..model.model import Model
from .layouts.columns import maybe_json
from .layouts.prompts import NO_ANSWER
from .layouts.sample import Example
from .task import Task, Turns

EndReason = Literal["complete", "length", "calls_differ", "context_full", "template"]


class _Exchange(NamedTuple):
    asked: list[Message]
    old_answer: list[Message]


class Dialogue:
    def __init__(self, model: Model, task: Task, sample: Example, key: str, choice: int) -> None:
        """`key` names the sample within the run. Raises `ApiError` if the first turn cannot be asked for."""
        self.turns: list[Turn] = []
        self.end_reason: EndReason | None = None
        self.end_message = ""
        self._model = model
        self._key, self._choice = f"{task.request['seed']} {key}", choice
        self._own_seed: int | None = sample.fields.get("seed")
        # Check the whole conversation now, before any of its turns has been paid for.
        self._ask = fitting(CHAT.read(_body(task.request, sample)).ask)
        self._given = self._ask.conversation
        if self._given.images:
            raise bad_request(self._given.images[0].where, "collect takes text alone")
        self.tools = self._given.tools.definitions
        self._exchanges = _exchanges(_with_call_ids(self._given.messages), task.turns)
        self.messages = self._exchanges[0].asked
        """The conversation so far, with the new turns."""
        self.plan = self._plan(self.messages, None)
        """The plan for the next turn or, once the dialogue has ended, for the last turn."""

    def add(self, turn: Turn) -> None:
        old_answer = self._exchanges[len(self.turns)].old_answer
        self.turns.append(turn)
        answer = reply_of(turn)
        self.messages = [*self.messages, answer]
        if turn.output.finish.reason == "length":
            self.end_reason = "length"
        elif len(self.turns) == len(self._exchanges):
            self.end_reason = "complete"
        elif asked := _redirected(self._exchanges[len(self.turns)].asked, old_answer, answer):
            self._go_on(turn, asked)
        else:
            self.end_reason = "calls_differ"

    def _go_on(self, turn: Turn, asked: list[Message]) -> None:
        model, messages = self._model, [*self.messages, *asked]
        index = len(self.messages) - 1
        prefix = Prefix(turn.prompt.ids + turn.output.ids, index)
        ids = written_ids(model.format, model.vocabulary.join(turn.output.ids), turn.output.finish)
        try:
            self.plan = self._plan(as_sampled(tuple(messages), index, ids), prefix)
        except ApiError as error:  # the turns so far are good all the same
            self.end_reason = "context_full" if error.code == TOO_LONG else "template"
            self.end_message = error.message
        else:
            self.messages = messages

    def _plan(self, messages: Sequence[Message], prefix: Prefix | None) -> Plan:
        """Each turn has a seed of its own, or an engine in deterministic mode would answer repeated samples alike."""
        key = f"{self._key} {self._choice} {len(self.turns)}" if self._choice or self.turns else self._key
        plan_id = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]
        seed = int(plan_id[:7], 16) if self._own_seed is None else self._own_seed + self._choice
        source = replace(self._given, messages=tuple(messages), prefix=prefix)
        ask = replace(self._ask, source=source, sampling=replace(self._ask.sampling, seed=seed))
        # Earlier turns already fetched the experts of all but the prefix's last token.
        if prefix and ask.fetch.experts_start is not None:
            ask = replace(ask, fetch=replace(ask.fetch, experts_start=len(prefix.ids) - 1))
        return make_plan(self._model, ask, plan_id)


def fitting(ask: Ask) -> Ask:
    return replace(ask, lowers_max_tokens=True)


def _body(request: dict[str, Any], sample: Example) -> dict[str, Any]:
    """The chat request for a sample. The sample's own fields override the run's."""
    messages = list(sample.messages)
    # A final old answer is never shown, so it must not get the sample refused.
    while messages[-1]["role"] == "assistant":
        messages.pop()
    body = request | sample.fields | {"messages": messages}
    if isinstance(variables := sample.fields.get("chat_template_kwargs"), dict):
        body["chat_template_kwargs"] = request.get("chat_template_kwargs", {}) | variables
    return body


def _exchanges(messages: list[Message], turns: Turns) -> list[_Exchange]:
    """One exchange for each turn to generate. What the assistant says before any question stays in the prompt."""
    exchanges: list[_Exchange] = []
    asked: list[Message] = []
    for is_answer, group in groupby(messages, lambda message: isinstance(message, Assistant)):
        if is_answer and _asks(asked):
            exchanges.append(_Exchange(asked, list(group)))
            asked = []
        else:
            asked += group
    if asked:
        exchanges.append(_Exchange(asked, []))
    if turns == "last":
        history = [message for each in exchanges[:-1] for message in (*each.asked, *each.old_answer)]
        if any(message.as_chat() == NO_ANSWER for message in history):
            raise bad_request(None, "this has several questions and no answers: pass --turns all, or --turns first")
        return [_Exchange(history + exchanges[-1].asked, [])]
    return exchanges[:1] if turns == "first" else exchanges


def _asks(messages: list[Message]) -> bool:
    return any(isinstance(message, User | ToolResult) for message in messages)


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """The messages with an ID on every call, and with that ID on the call's result."""
    linked, ids = list(messages), []
    for index, message in enumerate(messages):
        if isinstance(message, Assistant) and message.calls:
            calls = tuple(replace(call, id=call.id or f"c{index:04}{n:04}") for n, call in enumerate(message.calls))
            linked[index] = replace(message, calls=calls)
            ids += [call.id for call in calls]
    for index, number in pair_results(messages).items():
        result = messages[index]
        assert isinstance(result, ToolResult)
        linked[index] = replace(result, call_id=ids[number])
    return linked


def _redirected(following: list[Message], old_turn: list[Message], new_turn: Assistant) -> list[Message] | None:
    """The messages after the old turn, with the new turn's call IDs. None unless both turns made the same calls."""
    unmatched = list(new_turn.calls)
    new_ids: dict[str, list[str]] = {}
    for old in (call for message in old_turn for call in calls_of(message)):
        new = next((call for call in unmatched if _meaning(call) == _meaning(old)), None)
        if new is None:
            return None
        unmatched.remove(new)
        new_ids.setdefault(old.id, []).append(new.id)
    if unmatched:
        return None
    messages = []
    for message in following:
        if not isinstance(message, ToolResult):
            messages.append(message)
        elif ids := new_ids.get(message.call_id):
            messages.append(replace(message, call_id=ids.pop(0) if len(ids) > 1 else ids[0]))
        else:  # it answers a call that is only in the old turn's text
            return None
    return messages


def _meaning(call: ToolCall) -> tuple[str, Any]:
    return call.name, maybe_json(call.arguments)
