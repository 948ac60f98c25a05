"""One request in an episode: the plan that continues the right turn, and the record of its own."""

import sys
import time
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from tokenkeep.events import Notice

from ..core.conversation import Conversation, Prefix
from ..core.messages import Assistant, Message, start_of_reply
from ..core.packed import Packed, pack
from ..core.sample import Branch
from ..engines.base import Fetch
from ..errors import bad_request
from ..generation.ask import Ask
from ..generation.plan import Plan
from ..generation.planning import make_plan
from ..generation.turn import Turn
from ..model.model import Model
from ..prompt.extending import Unextendable
from .call_ids import as_sampled, random_ids, written_ids
from .digests import WholeReply, digest_of, digest_of_tools, tiebreakers_of, with_reasoning_apart
from .matching import Match, Matcher
from .new_turns import Echo, arrays_of, as_sent, outcome_of, reply_of, tokens_of
from .records import Answer, Columns, Episode, Lineage, NewTurn, NewTurns, Origin, Position, Settings, StoredPrompt
from .store import Store, check_vocabulary
from .stored_messages import store_asked, store_reply

Result = TypeVar("Result")

_ROOT = Lineage(pack([]), 0)
_REWRITTEN = Notice(
    "call_rewritten", "a call came back with another name or other arguments: the model sees what it wrote"
)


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
    unasked = [column for column in columns.for_each_token() if not fetch.column(type(column))]
    fetch = replace(fetch, columns=(*fetch.columns, *unasked))
    if columns.routed_experts:
        asked = experts_start if fetch.experts_start is None else fetch.experts_start
        fetch = replace(fetch, experts_start=min(asked, experts_start))
    return fetch


def refuse_given_tokens(ask: Ask) -> None:
    """Tokens from the client could not be told from those that were sampled."""
    prefix = ask.conversation.prefix
    if prefix or ask.resume_ids:
        where = prefix.where if prefix else "resume_token_ids"
        raise bad_request(where, "an episode keeps the tokens itself: send the messages alone")


def refuse_web_images(messages: Iterable[Message]) -> None:
    for image in (image for message in messages for image in message.images):
        if not image.digest:
            raise bad_request(image.where, "an episode keeps each image's bytes: send a data: URL, not a web URL")


def _cache_key(episode: Episode, turn: int | str) -> Hashable:
    """It has the episode's time, since a database that is made anew under a running server reuses keys."""
    return Lineage, episode.key, episode.created, turn


class Continuation:
    def __init__(
        self, store: Store, episode: Episode | None, model: Model, ask: Ask, named: int | None, agent: str | None
    ) -> None:
        """Without an episode, nothing is continued. `named` is the key of a turn that the request names."""
        self._model = model
        self._ask = ask
        self._agent = agent
        self._given = ask.conversation
        if episode and episode.format == 1:  # its turns know their tools only in the order that they came
            self._tools = digest_of(self._given.tools.definitions)
        else:
            self._tools = digest_of_tools(self._given.tools, model.cache)
        self._matcher = Matcher(model, ask, self._tools, named, agent)
        self._match, self._lineage = Match(), _ROOT
        self._settings = episode.settings if episode else Settings()
        self._warnings = self._given.warnings
        if episode:
            check_vocabulary(episode, model.vocabulary)
            self._match = self._matcher.match(store, episode)
            self._warnings = [*self._warnings, *self._unknown_calls(store, episode)]
        parent = self._match.parent
        if episode and parent:
            self._lineage = self._lineage_of(store, episode, parent.key)
        self._began = max(time.time_ns(), parent.origin.began + 1 if parent else 0)  # clocks can be set back

    def made(self, make: Callable[[Conversation], Result]) -> Result:
        """What `make` gives for the conversation that extends the parent's tokens."""
        parent, index, given = self._match.parent, self._match.message, replace(self._given, warnings=self._warnings)
        if not parent:
            return make(given)
        messages = as_sampled(
            given.messages, index, parent.answer.written_ids, [name for _, name in parent.answer.calls]
        )
        warnings = [*given.warnings, _REWRITTEN] if self._match.is_rewritten else given.warnings
        try:
            return make(replace(given, messages=messages, prefix=Prefix(self._prefix_ids(), index), warnings=warnings))
        except Unextendable:  # a branch is still on policy
            self._match, self._lineage = Match(cause=Branch("history_changed", index)), _ROOT
            return make(given)

    def plan(self, plan_id: str, created: int) -> Plan:
        def plan_for(source: Conversation) -> Plan:
            fetch = with_columns(self._ask.fetch, self._settings.columns, self._lineage.expert_rows)
            return make_plan(self._model, replace(self._ask, source=source, fetch=fetch), plan_id, created)

        return self.made(plan_for)

    def new_turns(self, plan: Plan, turns: list[Turn], echo: Echo) -> NewTurns:
        prompt, known, first = plan.prompts[0], len(self._lineage.ids), self._match.message + 1
        if prompt.packed[:known].tobytes() != self._lineage.ids.tobytes():
            raise AssertionError("a prompt does not extend its parent's tokens")
        origin = Origin(
            id=plan.id,
            created=plan.created,
            began=self._began,
            variables=self._given.variables,
            has_instructions=self._given.has_instructions,
        )
        spelling = self._spelling()
        position = Position(
            parent=self._match.parent.key if self._match.parent else None,
            tools=self._tools,
            first=first,
            history=self._matcher.history.digests[first:],
            cause=self._match.cause,
            spelling=spelling,
            agent=self._agent,
        )
        first_stored = start_of_reply(self._given.messages, self._match.message) if spelling else first
        added = np.asarray(prompt.packed[known:])
        return NewTurns(
            origin=origin,
            position=position,
            prompt=StoredPrompt(parent=position.parent, added=added, sampling=as_sent(plan.sampling)),
            messages=store_asked(self._given.messages[first_stored:]),
            parent_alias=spelling if self._match.is_rewritten else None,
            images=[span for span in prompt.images if span.start >= known],
            turns=[self._new_turn(turn, plan.seeds[turn.choice], echo) for turn in turns],
        )

    def remember(self, episode: Episode, plan: Plan, new: NewTurns, keys: list[int]) -> None:
        """Caches the first choice's tokens for the next turn. Other choices are seldom continued."""
        turn = new.turns[0]
        ids = plan.prompts[0].packed + pack(turn.tokens.ids.tobytes())
        rows = self._lineage.expert_rows + len(turn.arrays.get("experts", ()))
        self._model.cache.put(_cache_key(episode, keys[0]), Lineage(ids, rows), sys.getsizeof(ids))
        self._model.cache.put(_cache_key(episode, "latest"), keys[0], 0)

    def _lineage_of(self, store: Store, episode: Episode, turn: int) -> Lineage:
        """Once a turn is continued, few requests want it again, so it leaves the cache."""
        cache = self._model.cache
        lineage: Lineage | None = cache.take(_cache_key(episode, turn))
        if lineage:
            return lineage
        # Other workers may have made the turns since this one's latest.
        latest = cache.take(_cache_key(episode, "latest"))
        known = cache.take(_cache_key(episode, latest))
        return store.lineage(episode, turn, (latest, known) if known else None)

    def _unknown_calls(self, store: Store, episode: Episode) -> list[Notice]:
        """Warns of a tool call that this episode never issued. The parent's request checked the earlier messages."""
        parent, messages = self._match.parent, self._given.messages
        start = start_of_reply(messages, self._match.message) if parent else 0
        unknown = random_ids(self._model.format.calls, messages[start:])
        if parent:
            unknown -= {call_id for call_id, _ in parent.answer.calls}
        if unknown:
            unknown -= store.issued(episode, unknown)
        if not unknown:
            return []
        message = f"no turn of this episode has the call {min(unknown)}: it may have gone to another store"
        return [Notice("unknown_call_id", message)]

    def _prefix_ids(self) -> Packed:
        """A turn that a stop string ended is still open, so what the harness appended to it can follow its tokens."""
        ids, template = self._lineage.ids, self._model.template
        if not self._match.appended:
            return ids
        last = self._model.vocabulary.pieces[ids[-1]].decode(errors="replace")
        text = self._match.appended.removeprefix(last[len(last.rstrip()) :])  # a token such as `>\n` has some of it
        text = template.escaper.settle(template.escaper.answer(text))
        return ids + pack(template.encoder.encode_more(text, most=self._model.capacity))

    def _spelling(self) -> bytes:
        if not self._match.parent:
            return b""
        digest = self._matcher.history.digests[self._match.message]
        return b"" if digest == self._match.parent.answer.digest else digest

    def _new_turn(self, turn: Turn, seed: int | None, echo: Echo) -> NewTurn:
        reply = reply_of(turn, echo)
        answer, aliases = self._answer(turn, with_reasoning_apart(reply, self._model.template))
        return NewTurn(
            answer=answer,
            aliases=aliases,
            outcome=outcome_of(turn, seed),
            tokens=tokens_of(turn),
            arrays=arrays_of(turn, self._settings.columns, self._lineage.expert_rows),
            message=store_reply(reply),
        )

    def _answer(self, turn: Turn, reply: Assistant) -> tuple[Answer, list[bytes]]:
        """The turn's answer and its aliases.

        Without `keep_reasoning` it has no aliases: as in deployment, a changed reply is then rendered as it came.
        """
        raw = self._model.vocabulary.join(turn.output.ids) if turn.output.calls else b""
        history = self._matcher.history.copy()
        digest = history.add(reply)
        with_stop, by_ids = [], []
        if self._settings.keep_reasoning:
            whole = history.reply_through(len(history.messages) - 1)
            stopped = self._with_stop(turn, whole)
            with_stop = [each.digest() for each in stopped]
            by_ids = [each.digest_by_ids() for each in (whole, *stopped) if each.calls]
        answer = Answer(
            digest=digest,
            with_stop=with_stop,
            calls=[(call.id, call.name) for call in reply.calls],
            tiebreakers=tiebreakers_of(history.messages),
            reasoned=bool(reply.reasoning.strip()),
            cut_texts=self._cut_texts(turn, reply.text),
            written_ids=written_ids(self._model.format, raw, turn.output.finish),
        )
        return answer, with_stop + by_ids

    def _with_stop(self, turn: Turn, reply: WholeReply) -> list[WholeReply]:
        """A harness may trim the text before it puts the stop string back."""
        stop = turn.output.finish.matched
        if not isinstance(stop, str) or not stop.strip() or self._ask.reading.include_stop_str_in_output:
            return []
        return [reply._replace(text=text + stop) for text in dict.fromkeys([reply.text, reply.text.rstrip()])]

    def _cut_texts(self, turn: Turn, text: str) -> list[bytes]:
        """Gives `Answer.cut_texts`. A reply that was cut inside reasoning, a call or a character cannot be resumed."""
        if turn.output.finish.reason != "length" or turn.output.calls or not text.strip() or text.endswith("\ufffd"):
            return []
        if self._given.continue_final_message:
            text = self._matcher.history.messages[-1].text + text
        return [digest_of(text), digest_of(text.rstrip())]  # Anthropic's API takes no white space at the end
