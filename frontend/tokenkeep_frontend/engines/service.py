"""An engine and the model that goes with it, which may both come up after we do."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from ..core import limits
from ..core.conversation import Conversation
from ..core.messages import Image, ToolResult
from ..errors import FAULT, UNREACHABLE, ApiError, CommandError, EngineDown, TextOnly, bad_request, engine_unavailable
from ..model.defaults import EngineDefaults
from ..model.imports import import_transformers
from ..model.model import Model
from ..settings import DEFAULT_MODEL, EngineSettings, ModelSettings
from ..terminal import printable
from .base import Engine, EngineFacts
from .gate import Gate
from .image_tokens import ImageMeter
from .probe import Probe
from .retries import Retries, TimedRetries
from .sglang.engine import SglangEngine
from .tokenizer_check import compare_tokenizers
from .traffic import TrafficBoard

log = logging.getLogger("tokenkeep")

Result = TypeVar("Result")

_RECHECK_SECONDS = 10  # no engine loads another model in less


class Service:
    def __init__(self, engine: Engine, settings: ModelSettings, model: Model | None, resume_timeout: float = 0) -> None:
        self.engine = engine
        self.gate = Gate(engine)
        """Where a server's jobs go."""
        self.model = model
        self.facts: EngineFacts | None = None
        """None while the engine is not known to have our tokenizer. Nothing is generated then."""
        self.warnings: list[str] = []
        """Warnings from the last check of the engine. Those that arise after `start` are also logged."""
        self.base_names: set[str] = set()
        """Every name that the base model has had. A weight update renames it, and clients keep the earlier name."""
        self.new_retries: Callable[[], Retries] | None = None
        """None if a job that breaks is not to be sent again."""
        if resume_timeout:
            self.new_retries = partial(TimedRetries, resume_timeout, self._check_after)
        self._settings = settings
        self._identity = Probe(self._check_identity)
        self._health = Probe(engine.health)
        self._meter = ImageMeter(self.gate)
        self._rechecks: asyncio.Task[None] | None = None

    @staticmethod
    def open(
        model_settings: ModelSettings, engine_settings: EngineSettings, board: TrafficBoard | None = None
    ) -> "Service":
        if engine_settings.backend:
            import_transformers()
            model = Model(model_settings.model, model_settings) if model_settings.model else None
            engine = SglangEngine(engine_settings, board)
            return Service(engine, model_settings, model, engine_settings.resume_timeout)
        model = Model(model_settings.model or DEFAULT_MODEL, model_settings)
        return Service(_local_engine(model), model_settings, model)

    async def start(self) -> ApiError | None:
        """Check the engine if it is up, or return why it is not. Raises `CommandError` for a wrong key or tokenizer."""
        await self._identity.wait()
        failure = self._identity.failure
        if failure and failure.code in ("engine_key", "engine_mismatch"):
            raise CommandError(failure.message)
        if self._rechecks is None:
            self._rechecks = asyncio.create_task(self._recheck_for_ever())
        return failure

    async def ready(self) -> Model:
        """The model, once the engine has been seen to have it too."""
        if not self.facts:
            await self._identity.wait()
        self._raise_unless_met()
        assert self.model
        return self.model

    async def loaded(self) -> Model:
        """The model, for work that generates nothing and so can go on while the engine is away."""
        return self.model or await self.ready()

    async def wait_until_ready(self) -> Model:
        """Like `ready`, but waits for a pause to end, and waits up to `--resume-timeout` for an absent engine."""
        if not self.facts:  # a trainer may have stopped the engine for a pause
            await self.gate.wait_until_open()
        return await self._through_breaks(self.ready)

    async def measured(self, conversation: Conversation) -> Conversation:
        """The conversation with each image's count of tokens.

        A text-only model gets a note in place of an image in a tool result. Any other image is an error for it.
        """
        images = conversation.images
        if not images:
            return conversation
        try:
            return replace(conversation, image_tokens=await self._measure(images))
        except TextOnly as refusal:
            for message in conversation.messages:
                if message.images and not isinstance(message, ToolResult):
                    raise refusal.renamed({refusal.param or "": message.images[0].where}) from None
            return conversation.with_notes_for(images)

    async def _measure(self, images: list[Image]) -> dict[str, int]:
        model = await self._through_breaks(self.loaded)
        model.vision.check(images[0])
        if len(images) > limits.IMAGES:
            raise bad_request(images[limits.IMAGES].where, f"a request has at most {limits.IMAGES} images")
        for image in images:
            if image.problem:
                raise bad_request(image.where, image.problem)
            if not image.digest and not self._settings.allow_image_urls:
                raise bad_request(
                    image.where, "send a data: URL: a web URL needs --allow-image-urls, and no episode takes one"
                )

        async def measure() -> dict[str, int]:
            return await self._meter.measure(await self.ready(), images)

        return await self._through_breaks(measure)

    async def adapters_seen(self, wanted: str) -> list[str]:
        return await self._through_breaks(partial(self.engine.adapters_seen, wanted))

    async def _through_breaks(self, ask: Callable[[], Awaitable[Result]]) -> Result:
        """Await `ask`, and retry it while the engine is absent, for as long as a job would be retried."""
        retries = None
        while True:
            try:
                return await ask()
            except ApiError as error:
                if not self.new_retries or not error.retryable:
                    raise
                retries = retries or self.new_retries()
                await retries(error)

    async def check_health(self, *, briefly: bool) -> None:
        """Raise if the engine is unwell. With `briefly`, a slow answer is not awaited, and the last answer is used."""
        probes = self._identity, self._health
        await asyncio.gather(*(probe.wait_briefly() if briefly else probe.wait() for probe in probes))
        self._raise_unless_met()
        if self._health.failure:
            raise self._health.failure.with_traceback(None)

    def note(self, error: ApiError) -> None:
        """Learn from a request's failure."""
        if isinstance(error, EngineDown):
            self._health.failure = error
        if error.code in (FAULT, UNREACHABLE):  # The engine may have restarted with other limits for images.
            self._meter.forget()
        if error.code == UNREACHABLE:  # The engine may come back with another model, so it must be checked again.
            self.facts = None

    async def close(self) -> None:
        if self._rechecks:
            self._rechecks.cancel()
        self._identity.cancel()
        self._health.cancel()
        await self.gate.close()
        await self.engine.close()

    async def _check_after(self, error: ApiError) -> None:
        """Check the engine before a retry, since it may have come back with another vocabulary."""
        self.note(error)
        await self.ready()

    def _raise_unless_met(self) -> None:
        if not self.facts:
            failure = self._identity.failure or engine_unavailable("the engine's tokenizer is being checked")
            raise failure.with_traceback(None)  # it is raised many times, and would keep every traceback

    async def _recheck_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            await self._identity.wait_briefly()

    async def _check_identity(self) -> None:
        """Read the engine's facts and, if they have changed, compare its tokenizer with ours.

        A failed read clears the facts only if the engine is unreachable: a router that lost an engine may still serve.
        """
        try:
            facts = await self.engine.facts()
        except ApiError as error:
            self.note(error)
            raise
        known = self.facts
        if facts == known or (known and not facts.tokenizer and known.tokenizer):
            return
        # A weight update changes the name alone, so requests go on while the tokenizer is compared again.
        if known and facts.tokenizer != known.tokenizer:
            self.facts = None
        try:
            await self._meet(facts)
        except CommandError as error:
            self.facts = None
            raise ApiError(503, "engine_mismatch", str(error)) from None
        self.facts = facts

    async def _meet(self, facts: EngineFacts) -> None:
        model = await self._model_for(facts)
        warnings = [*facts.warnings, *model.warnings]
        if not self._settings.follow_engine and facts.defaults not in (None, EngineDefaults()):
            warnings.append("the engine's template, revision and defaults are not followed: a dataset began without.")
        if facts.tokenizer:
            warnings += await compare_tokenizers(model, self.engine, facts.tokenizer)
        model.name = self._settings.served_model_name or facts.name or model.name
        self.base_names.update(filter(None, (model.name, facts.name)))
        if facts.context_length:  # the engine refuses more than its own, whatever the flag says
            model.context_length = min(facts.context_length, self._settings.max_model_len or facts.context_length)
            model.reserved_tokens, model.longest_prompt = facts.reserved_tokens, facts.longest_prompt
        for warning in warnings:
            if self._rechecks and warning not in self.warnings:
                log.warning("%s", printable(warning))
        self.model, self.warnings = model, warnings

    async def _model_for(self, facts: EngineFacts) -> Model:
        """The model is loaded anew if the engine's flags change it."""
        source = self.model.source if self.model else facts.tokenizer
        if not source:
            raise CommandError(f"{self.engine} does not say which model it has: pass --model")
        defaults = facts.defaults if self._settings.follow_engine else None
        if self.model and defaults in (None, self.model.engine_defaults):
            return self.model
        return await asyncio.to_thread(Model, source, self._settings, defaults, source == facts.tokenizer)


def _local_engine(model: Model) -> Engine:
    try:
        from .local import LocalEngine
    except ImportError:
        raise CommandError(
            "without --backend the model runs here, which needs PyTorch: install the `local` extra"
        ) from None
    return LocalEngine(model)
