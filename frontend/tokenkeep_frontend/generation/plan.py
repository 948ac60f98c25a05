"""An `Ask`, made ready to run."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from tokenkeep import Completion, Finish, Keeper, Options, Step, Vocabulary
from tokenkeep.events import Notice
from tokenkeep.formats import Format

from ..core.conversation import Conversation
from ..core.messages import Assistant
from ..engines.base import PENALTIES, Adapter, Fetch, Job, Prompt, Routing, Sampling, new_id
from ..prompt.samples import SAMPLE_TOOL
from .ask import Ask


@dataclass(frozen=True, kw_only=True)
class Plan:
    """With the engine's steps, this is all that the turns depend on. Choice i continues prompt i // n."""

    ask: Ask
    prompts: list[Prompt]
    options: Options
    vocabulary: Vocabulary
    model: str
    sampling: Sampling = field(default_factory=Sampling)
    adapters: list[Adapter | None] = field(default_factory=list)
    """An adapter or None for each prompt, or an empty list."""
    capacity: int | None = None
    """The most tokens that a prompt and its output may have together."""
    longest_prompt: int | None = None
    is_cut_to_context: bool = False
    """The output has less room than `max_tokens` asked for."""
    experts_shape: tuple[int, int] | None = None
    warnings: tuple[Notice, ...] = ()
    """Warnings about the request. They are added to each choice's finish."""
    id: str = field(default_factory=new_id)
    created: int = field(default_factory=lambda: int(time.time()))
    assumed_prompt: list[int] = field(default_factory=list)
    """Stands in for a capture's unknown prompt, to tell the parser where the output starts. No reply shows it."""

    @cached_property
    def format(self) -> Format:
        return Format.of(self.options)

    @property
    def choices(self) -> range:
        return range(len(self.prompts) * self.ask.n)

    def prompt(self, choice: int) -> Prompt:
        return self.prompts[choice // self.ask.n]

    def routing(self, choice: int) -> Routing:
        return self.ask.routing[choice // self.ask.n] if self.ask.routing else Routing()

    def keeper(self, choice: int) -> Keeper:
        """Raises `ValueError` if the output cannot be read with these options after this prompt."""
        keeper = self._keepers[choice // self.ask.n].sibling()
        if self.ask.resume_ids:
            keeper.resume(self.ask.resume_ids)
        return keeper

    @cached_property
    def resumed(self) -> Completion | None:
        """What the client has of the output: the reply that ended with its `resume_ids`."""
        if not self.ask.resume_ids:
            return None
        keeper = self._keepers[0].sibling()
        delta = keeper.feed(Step(self.ask.resume_ids))
        return Completion.of([delta] if delta.finish else [delta, keeper.pause()])

    def unparsed_call(self, ids: Sequence[int], finish: Finish) -> str | None:
        """The name of the first tool call in an output that was read without tools, or None if it has no call."""
        if not self.options.tool_call_parser:
            return None
        ended = finish.stop is not None and finish.stop.kind != "string"
        step = Step([*self.ask.resume_ids, *ids], finish="stop" if ended else "length")
        try:
            calls = Completion.of([self._keeper_of_calls.sibling().feed(step)]).calls
        except ValueError:  # The prompt ends at a point from which no call can be parsed.
            return None
        return calls[0].name if calls else None

    def stops_on(self, token: int) -> bool:
        """Whether the engine ends an output with this token."""
        sampling = self.ask.sampling
        return not sampling.ignore_eos and (token in self.vocabulary.eos or token in sampling.stop_token_ids)

    def job(self, choice: int) -> Job:
        has_stops = bool(self.options.stop)
        return Job(
            choice=choice,
            prompt=self.prompt(choice),
            sampling=replace(self.sampling, seed=self.seeds[choice]),
            fetch=self._fetch(choice),
            experts_shape=self.experts_shape,
            routing=self.routing(choice),
            adapter=self.adapters[choice // self.ask.n] if self.adapters else None,
            room=self.capacity - self.prompt(choice).length if self.capacity else None,
            stream=self.ask.stream or has_stops,  # only a stream can be ended at a stop string
            has_stops=has_stops,
        )

    def call_id(self, choice: int, index: int, name: str) -> str:
        """A call's ID. It is empty for a resumed call, since the client got the ID with the call's start."""
        if self.resumed and index < len(self.resumed.calls):
            return ""
        return self.format.call_id(name, self._earlier_calls + index, seed=f"{self.id} {choice} {index}")

    @cached_property
    def _earlier_calls(self) -> int:
        """The number of calls in the history. Some model families number their calls over the whole conversation."""
        source = self.ask.source
        messages = source.messages if isinstance(source, Conversation) else ()
        return sum([len(message.calls) for message in messages if isinstance(message, Assistant)])

    @cached_property
    def _keepers(self) -> list[Keeper]:
        """A keeper for each prompt, which its choices copy: there may be a million tokens and a hundred choices."""
        return [Keeper(self.vocabulary, self.options, prompt.packed or self.assumed_prompt) for prompt in self.prompts]

    @cached_property
    def _keeper_of_calls(self) -> Keeper:
        tools = self.ask.conversation.callable_tools or [SAMPLE_TOOL]  # without any, no call is looked for
        options = replace(self.options, tools=tools, stop=[])
        return Keeper(self.vocabulary, options, self.prompts[0].packed or self.assumed_prompt)

    def _fetch(self, choice: int) -> Fetch:
        """What to fetch for a choice. A client that resumes already has the experts of all its tokens but the last."""
        fetch, resumed = self.ask.fetch, len(self.ask.resume_ids)
        if fetch.experts_start is None or not resumed:
            return fetch
        return replace(fetch, experts_start=max(fetch.experts_start, self.prompt(choice).length + resumed - 1))

    @cached_property
    def seeds(self) -> list[int | None]:
        return list(map(self._seed, self.choices))

    def _seed(self, choice: int) -> int | None:
        """Each choice has its own seed, or an engine in deterministic mode would give them all the same tokens."""
        if self.sampling.seed is None:
            return secrets.randbits(31) if self.ask.n > 1 else None
        seed = self.sampling.seed + choice % self.ask.n
        return seed - 2**64 if seed >= 2**63 else seed  # The engine's seeds are signed 64-bit numbers.


def penalties_in(sampling: Sampling) -> list[str]:
    """The penalties in use. An engine counts only the tokens of the present job for them, so a resume resets them."""
    return [name for name, neutral in PENALTIES.items() if getattr(sampling, name) not in (None, neutral)]


def forgotten(penalties: Sequence[str]) -> Notice:
    message = f"the output was resumed, and {' and '.join(penalties)} did not count the tokens before that"
    return Notice("penalties_forgotten", message)
