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
"""The request fields that bring a grammar, worded for error messages."""

PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
"""Each penalty, with the value at which it has no effect."""
DISTRIBUTION = ("temperature", "top_p", "top_k", "min_p", *PENALTIES)
"""The numbers that shape the distribution. Every client and engine has the same names for them."""


class Sampling(Struct, frozen=True, kw_only=True):
    """None leaves a value to the model's defaults, and then to the engine's."""

    max_tokens: int | None = None
    """None means as many tokens as fit in the context."""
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
        """The fields of `DISTRIBUTION` that are set."""
        return {name: getattr(self, name) for name in DISTRIBUTION if getattr(self, name) is not None}

    def at_most(self, tokens: int) -> "Sampling":
        max_tokens = tokens if self.max_tokens is None else min(self.max_tokens, tokens)
        return replace(self, max_tokens=max_tokens, min_tokens=min(self.min_tokens, max_tokens))

    def given(self) -> dict[str, Any]:
        """The fields of `distribution()`, and the options such as `logit_bias` that are in use."""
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
    """The lists in SGLang's `meta_info` that hold this column, by key."""

    def request_fields(self) -> dict[str, Any]:
        """The fields that ask SGLang's `/generate` for this column."""
        raise NotImplementedError

    def read(self, ids: list[int], *lists: list[Any]) -> Columns:
        """The values for an event's new tokens. `lists` has those tokens' items from each of the class's `lists`."""
        raise NotImplementedError

    def meta_info(self, columns: Columns, total: int) -> dict[str, Any]:
        """The `meta_info` keys that show one or more tokens' values in a reply. `total` counts the output so far."""
        raise NotImplementedError

    def to_arrays(self, output: Completion) -> Arrays:
        """The values as arrays to store. Only a column that samples can have overrides this and `from_arrays`."""
        return {}

    def from_arrays(self, arrays: Arrays, tokens: int) -> dict[str, Any]:
        """The `SampleTurn` fields for a turn of this many tokens. Raises `KeyError` if some tokens have no value."""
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
    """How to cache, queue and route a prompt's choices. An engine ignores the fields that it has no use for."""

    rid: str | None = None
    """The client's own ID for the request, by which it can abort it. This ID never reaches an engine."""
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
    """All of the client's headers. Only a few of them are passed on to the engine."""

    @property
    def affinity(self) -> str | None:
        """A key for routing. Requests with the same key share a prefix, so they should reach the same cache."""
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
        """The IDs as a list. It is built on demand, since a plain request never needs it."""
        return self.packed.tolist()

    @cached_property
    def json(self) -> list[bytes | memoryview]:
        """The IDs without the brackets, in parts. Encoded once, since a million tokens may have a hundred choices."""
        return [as_json_items(self._with_single_pads() if self.images else self.packed)]

    def has_pad_in(self, ids: Iterable[int]) -> bool:
        """Whether `ids` hold the image pad token. After this prompt, the engine would take it for one more image."""
        return bool(self.images) and self.packed[self.images[0].start] in ids

    def _with_single_pads(self) -> Packed:
        """The IDs with only one pad token for each image, since the engine repeats the pad itself."""
        ids, position = pack([]), 0
        for span in self.images:
            ids += self.packed[position : span.start + 1]
            position = span.end
        return ids + self.packed[position:]


class ExtendedPrompt(Prompt):
    """A prompt followed by some of its output, for resuming a choice.

    It shares the prompt's memory, since an engine's failure makes every choice resume at once.
    """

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
    """The model's number of layers, and how many experts a token is routed to in each."""
    routing: Routing = Routing()
    adapter: Adapter | None = None
    room: int | None = None
    """How many tokens fit after the prompt, if that is known."""
    stream: bool = False
    has_stops: bool = False
    """Whether the request has stop strings, at which the job will be aborted."""


class EngineFacts(Struct, frozen=True):
    """What the engine reports about itself. A field keeps its default if the engine does not tell."""

    tokenizer: str | None = None
    name: str | None = None
    context_length: int | None = None
    reserved_tokens: int = 0
    """How many tokens of the context the engine keeps for its own use."""
    longest_prompt: int | None = None
    defaults: EngineDefaults | None = None
    warnings: tuple[str, ...] = ()
    """Warnings to show to whoever starts the server."""


class Weights(Struct, frozen=True):
    """New weights for the engines to load."""

    model_path: str
    weight_version: str
    options: dict[str, Any] = {}
    """The other fields of SGLang's `/update_weights_from_disk`."""


class Load(Struct, frozen=True):
    """The result of asking one engine to load new weights."""

    engine: str
    outcome: Literal["loaded", "refused", "unreachable", "unknown"]
    """After `refused` or `unreachable`, the engine still has its old weights intact."""
    problem: str = ""


class Sink(Protocol):
    """Where an engine pushes a job's steps."""

    @property
    def finished(self) -> bool:
        """Whether no more steps are wanted. After a stop string, this is true before the engine has finished."""

    def push(self, step: Step) -> bool:
        """Returns whether the next step may follow at once. If not, and it is not finished, await `drain`."""

    def push_token(self, token: int, logprob: float | None) -> bool:
        """The same as `push`, but cheaper, for a step that is one token and nothing else."""

    async def drain(self) -> None: ...

    def interrupt(self) -> bool:
        """Called when a pause begins. Returns whether the job may be aborted, because a later job can resume it."""


class Engine:
    """An engine's failures are `ApiError`s, which say whether to try again. `str(engine)` describes it to a user.

    The default methods suit an engine that runs in this process.
    """

    is_shared = False
    """Whether all workers reach the same engine. If not, each worker has its own."""

    async def generate(self, job: Job, sink: Sink) -> None:
        """Push steps until the sink is finished. However this ends, cancelled too, the engine stops generating."""
        raise NotImplementedError

    async def abort(self, job: Job) -> bool:
        """Ask for a running job's last step now. Returns whether the engine took the request."""
        return False

    async def facts(self) -> EngineFacts:
        return EngineFacts()

    async def tokenize(self, body: dict[str, Any]) -> list[int] | None:
        """The engine's own IDs for a `prompt` or for `messages`, or None if it offers no tokenizing."""
        return None

    async def adapters(self) -> list[str]:
        """The names of the LoRA adapters that it has loaded now."""
        return []

    async def adapters_seen(self, wanted: str) -> list[str]:
        """The names of all adapters that the engine has ever listed. It is asked again unless `wanted` is one."""
        return []

    async def weight_versions(self) -> set[str]:
        """The versions that the engines report for their present weights. The set is empty if none reports one."""
        return set()

    async def load_weights(self, weights: Weights) -> list[Load]:
        """Have every engine load the weights, and report their version from then on. No job may be running."""
        raise NotImplementedError

    async def health(self) -> None:
        """Raises if the engine is gone. It generates nothing, since the engine may be paused or asleep."""

    async def close(self) -> None:
        """Let go of its connections or threads."""


async def meta_of(engine: Engine, job: Job) -> dict[str, Any]:
    """Run a job only for its steps' `meta`. The job samples at most one token, which is thrown away."""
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
