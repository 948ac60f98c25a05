"""The whole interface to an engine."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from tokenkeep import Completion, Step
from tokenkeep.columns import Columns

from ..core.conversation import Grammar
from ..core.messages import ImageSpan
from ..core.packed import Packed, as_json_items, pack
from ..core.sample import Arrays
from ..errors import NO_ADAPTER, ApiError, engine_aborted
from ..model.defaults import EngineDefaults

Kind = TypeVar("Kind", bound="Column")

NOT_FINITE = -9999.0
"""Stands for a logprob that JSON cannot hold."""

UNKNOWN_VERSION = "unknown"
"""The weight version of tokens for which the engine never gave one that can be trusted."""

DEFAULT_VERSION = "default"
"""What SGLang calls the weights that it starts with."""

GRAMMAR_FIELDS = "response_format, regex, ebnf, a forced tool_choice, strict tools or parallel_tool_calls"
"""For errors: what brings a grammar."""

PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
"""With the value at which each does nothing."""
DISTRIBUTION = ("temperature", "top_p", "top_k", "min_p", *PENALTIES)
"""The numbers that shape the distribution. Every client and engine has the same names for them."""


class Sampling(Struct, frozen=True, kw_only=True):
    """None leaves a value to the model's defaults, and then to the engine's."""

    max_tokens: int | None = None
    """None is all that fits."""
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    grammar: Grammar | None = None

    def distribution(self) -> dict[str, float]:
        """Those of `DISTRIBUTION` that are set."""
        return {name: getattr(self, name) for name in DISTRIBUTION if getattr(self, name) is not None}

    def at_most(self, tokens: int) -> "Sampling":
        max_tokens = tokens if self.max_tokens is None else min(self.max_tokens, tokens)
        return replace(self, max_tokens=max_tokens, min_tokens=min(self.min_tokens, max_tokens))

    def given(self) -> dict[str, Any]:
        """Those, and the ones that are off unless they are set."""
        others = "logit_bias", "min_tokens", "ignore_eos", "stop_token_ids"
        return self.distribution() | {name: getattr(self, name) for name in others if getattr(self, name)}


class ListFormat(NamedTuple):
    """How to decode a list of `meta_info` while it arrives."""

    item_end: bytes
    """What ends an item that is itself a list."""
    decode: Callable[[Any], list[Any]]


class Column(Struct, frozen=True):
    """A value for each sampled token, as a request asks for it. `columns/` has a file for each kind."""

    lists: ClassVar[dict[str, ListFormat]]
    """Where SGLang's `meta_info` has it."""

    def request_fields(self) -> dict[str, Any]:
        """For SGLang's `/generate`."""
        raise NotImplementedError

    def read(self, ids: list[int], *lists: list[Any]) -> Columns:
        """For an event's new tokens, from their part of each of its `lists`."""
        raise NotImplementedError

    def meta_info(self, columns: Columns, total: int) -> dict[str, Any]:
        """For a reply. These tokens, of which there is at least one, bring their choice to `total`."""
        raise NotImplementedError

    def to_arrays(self, output: Completion) -> Arrays:
        """For a store. This and the next are for a kind that samples can have."""
        return {}

    def from_arrays(self, arrays: Arrays, tokens: int) -> dict[str, Any]:
        """For a `SampleTurn` that sampled so many tokens. Raises `KeyError` if some have no value."""
        return {}


class Fetch(Struct, frozen=True, kw_only=True):
    """What to get from the engine beside the IDs."""

    logprobs: bool = False
    alternatives: int = 0
    columns: tuple[Column, ...] = ()
    prompt_scores: bool = False
    """Adds `prompt_logprobs`, and any `prompt_alternatives` and `prompt_token_scores`, to the first step's `meta`."""
    prompt_alternatives: int = 0
    scores_start: int = 0
    """The prompt is scored after this position, and may come from the cache before it."""
    experts_start: int | None = None
    """Adds `routed_experts`, from this position on, to the last step's `meta`."""
    meta_info: bool = False
    """Adds the engine's own report to each step's `meta`, as `meta_info`."""
    prompt_ids: bool = False
    """Adds the prompt as the engine has it to the first step's `meta`, as `prompt_ids`."""

    def column(self, kind: type[Kind]) -> Kind | None:
        return next((column for column in self.columns if isinstance(column, kind)), None)

    @property
    def has_extras(self) -> bool:
        return bool(self.columns) or self.prompt_scores or self.experts_start is not None


class Routing(Struct, frozen=True, kw_only=True):
    """How to cache, queue and route a prompt's choices. An engine without a cache, queue or peers has no use for it."""

    rid: str | None = None
    """The client's own name for them, by which it can abort them. It never reaches an engine."""
    cache_salt: str | None = None
    extra_key: str | None = None
    priority: int | None = None
    session_id: str | None = None
    routing_key: str | None = None
    routed_dp_rank: int | None = None
    disagg_prefill_dp_rank: int | None = None
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: int | None = None
    headers: dict[bytes, bytes] = {}
    """All of the client's. An engine's client picks out the few that it passes on."""

    @property
    def affinity(self) -> str | None:
        """Requests with the same one share a prefix, so they should reach the same cache."""
        return self.routing_key or self.session_id


class Adapter(Struct, frozen=True):
    """A LoRA adapter, by the name under which the engine loaded it."""

    name: str
    param: str
    """The client's field that named it."""

    def refused(self, cause: str) -> ApiError:
        error = ApiError(
            400, NO_ADAPTER, f"{self.param}: the LoRA adapter {self.name!r:.200} cannot be used: {cause}", self.param
        )
        if self.param == "model":  # the client may have meant no adapter, as in `qwen3:8b`
            return error.adding("What follows a colon names an adapter, unless the whole is the --served-model-name")
        return error


def new_id() -> str:
    """SGLang's abort ends every request whose ID starts with the one given, so all are random and of one length."""
    return secrets.token_hex(16)


@dataclass
class Prompt:
    packed: Packed
    """Empty only in a capture, whose prompt is not known."""
    images: tuple[ImageSpan, ...]

    def __init__(self, ids: Sequence[int], images: tuple[ImageSpan, ...] = ()) -> None:
        self.packed = pack(ids)
        self.length = len(ids)
        self.images = images

    @cached_property
    def ids(self) -> list[int]:
        """A plain request does without this."""
        return self.packed.tolist()

    @cached_property
    def json(self) -> list[bytes | memoryview]:
        """The IDs without the brackets, in parts. Encoded once, since a million tokens may have a hundred choices."""
        return [as_json_items(self._with_single_pads() if self.images else self.packed)]

    def has_pad_in(self, ids: Iterable[int]) -> bool:
        """After this prompt, the engine would take such a token for one more image."""
        return bool(self.images) and self.packed[self.images[0].start] in ids

    def _with_single_pads(self) -> Packed:
        """The engine repeats each image's pad itself."""
        ids, position = pack([]), 0
        for span in self.images:
            ids += self.packed[position : span.start + 1]
            position = span.end
        return ids + self.packed[position:]


class ExtendedPrompt(Prompt):
    """A prompt and some of its output. It shares the prompt's memory, since one break resumes every choice at once."""

    def __init__(self, prompt: Prompt, output: Sequence[int]) -> None:
        self._prompt = prompt
        self._output = pack(output)
        self.length = prompt.length + len(output)
        self.images = prompt.images

    @cached_property
    def packed(self) -> Packed:  # type: ignore[override]
        return self._prompt.packed + self._output

    @cached_property
    def json(self) -> list[bytes | memoryview]:
        if not self._output:
            return self._prompt.json
        return [*self._prompt.json, b",", as_json_items(self._output)]


class Job(Struct, frozen=True, kw_only=True):
    """One choice to generate."""

    id: str = field(default_factory=new_id)
    choice: int = 0
    prompt: Prompt
    sampling: Sampling = Sampling()
    fetch: Fetch = Fetch()
    experts_shape: tuple[int, int] | None = None
    """The model's layers, and its experts for a token in each."""
    routing: Routing = Routing()
    adapter: Adapter | None = None
    room: int | None = None
    """How many tokens fit after the prompt, if that is known."""
    stream: bool = False
    has_stops: bool = False
    """It will be aborted if a stop string comes."""


class EngineFacts(Struct, frozen=True):
    """As much as the engine says of itself."""

    tokenizer: str | None = None
    name: str | None = None
    context_length: int | None = None
    reserved_tokens: int = 0
    """Of the context, for its own use."""
    longest_prompt: int | None = None
    defaults: EngineDefaults | None = None
    warnings: tuple[str, ...] = ()
    """For whoever starts the server."""


class Weights(Struct, frozen=True):
    """New ones, for engines to load."""

    model_path: str
    weight_version: str
    options: dict[str, Any] = {}
    """The other fields of SGLang's `/update_weights_from_disk`."""


class Load(Struct, frozen=True):
    """How one engine took new weights."""

    engine: str
    outcome: Literal["loaded", "refused", "unreachable", "unknown"]
    """One that refused, or was unreachable, still has its old weights, whole."""
    problem: str = ""


class Sink(Protocol):
    """Where an engine pushes a job's steps."""

    @property
    def finished(self) -> bool:
        """No more are wanted. A stop string brings this about before the engine's own finish."""

    def push(self, step: Step) -> bool:
        """Returns whether the next step may follow at once. If not, and it is not finished, await `drain`."""

    def push_token(self, token: int, logprob: float | None) -> bool:
        """The same as `push`, but cheaper, for a step that is one token and nothing else."""

    async def drain(self) -> None: ...

    def interrupt(self) -> bool:
        """A pause begins. Returns whether the job may be aborted, since another can go on from there."""


class Engine:
    """Its failures are `ApiError`s, which say whether to try again. `str` describes it.

    The defaults are for an engine in this process.
    """

    is_shared = False
    """Whether all workers reach the same one."""

    async def generate(self, job: Job, sink: Sink) -> None:
        """Push steps until the sink is finished. However this ends, cancelled too, the engine stops generating."""
        raise NotImplementedError

    async def abort(self, job: Job) -> bool:
        """Ask for a running job's last step now. Returns whether the engine took the request."""
        return False

    async def facts(self) -> EngineFacts:
        return EngineFacts()

    async def tokenize(self, body: dict[str, Any]) -> list[int] | None:
        """The engine's own IDs for a `prompt` or for `messages`, if it has a tokenizer of its own and tells."""
        return None

    async def adapters(self) -> list[str]:
        """The names of the LoRA adapters that it has loaded now."""
        return []

    async def adapters_seen(self, wanted: str) -> list[str]:
        """The names that it lists, or ever did. It is asked again unless `wanted` is among them."""
        return []

    async def weight_versions(self) -> set[str]:
        """What the engines call the weights that they have now. Empty if none tells."""
        return set()

    async def load_weights(self, weights: Weights) -> list[Load]:
        """Have every engine load them, and report their version from then on. No job is running."""
        raise NotImplementedError

    async def health(self) -> None:
        """Raises if the engine is gone. It generates nothing, since the engine may be paused or asleep."""

    async def close(self) -> None:
        """Let go of its connections or threads."""


async def meta_of(engine: Engine, job: Job) -> dict[str, Any]:
    """For a job of at most one token, which is thrown away."""
    sink = _MetaSink()
    await engine.generate(job, sink)
    return sink.meta


class _MetaSink(Struct):
    finished: bool = False
    meta: dict[str, Any] = {}

    def push(self, step: Step) -> bool:
        self.meta |= step.meta or {}
        self.finished = step.finish is not None
        if step.finish == "abort":
            raise engine_aborted()
        return not self.finished

    def push_token(self, token: int, logprob: float | None) -> bool:
        return True

    async def drain(self) -> None:
        """It is never full."""

    def interrupt(self) -> bool:
        return False
