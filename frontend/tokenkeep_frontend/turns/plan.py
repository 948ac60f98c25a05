"""An `Ask`, made ready to run."""

import secrets
import time
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from tokenkeep import Keeper, Options, Vocabulary
from tokenkeep.events import Notice
from tokenkeep.formats import Format

from ..engines.base import Job, Prompt, Routing, Sampling, new_id
from ..model.conversation import Conversation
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
    capacity: int | None = None
    """For a prompt and its output together."""
    warnings: tuple[Notice, ...] = ()
    """About the request. Each choice's finish has them."""
    id: str = field(default_factory=new_id)
    created: int = field(default_factory=lambda: int(time.time()))
    assumed_prompt: list[int] = field(default_factory=list)
    """Says where the output starts if the prompt is not known, as in a capture. It is never reported."""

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
        return self._keepers[choice // self.ask.n].sibling()

    def job(self, choice: int) -> Job:
        has_stops = bool(self.options.stop)
        return Job(
            choice=choice,
            prompt=self.prompt(choice),
            sampling=replace(self.sampling, seed=self._seed(choice)),
            fetch=self.ask.fetch,
            routing=self.routing(choice),
            room=self.capacity - len(self.prompt(choice).ids) if self.capacity else None,
            stream=self.ask.stream or has_stops,  # only a stream can be ended at a stop string
            urgent=has_stops,
        )

    def call_id(self, choice: int, index: int, name: str) -> str:
        source = self.ask.source
        earlier = source.earlier_calls if isinstance(source, Conversation) else 0
        return self.format.call_id(name, earlier + index, seed=f"{self.id} {choice} {index}")

    @cached_property
    def _keepers(self) -> list[Keeper]:
        """A prompt is read once: it may have a million tokens and a hundred choices."""
        return [Keeper(self.vocabulary, self.options, prompt.ids or self.assumed_prompt) for prompt in self.prompts]

    def _seed(self, choice: int) -> int | None:
        """Each choice has its own, or an engine in deterministic mode would give them all the same tokens."""
        if self.sampling.seed is None:
            return secrets.randbits(31) if self.ask.n > 1 else None
        seed = self.sampling.seed + choice % self.ask.n
        return seed - 2**64 if seed >= 2**63 else seed  # the engine's are signed 64-bit numbers
