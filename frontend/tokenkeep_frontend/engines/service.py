"""An engine and the model that goes with it, which may both come up after we do."""

import asyncio
import logging
from pathlib import Path

from ..errors import UNREACHABLE, ApiError, CommandError, engine_unavailable
from ..model.imports import import_transformers
from ..model.model import Model, load_tokenizer
from ..settings import DEFAULT_MODEL, EngineSettings, ModelSettings
from .base import Engine, EngineFacts
from .probe import Probe
from .sglang.engine import SglangEngine

log = logging.getLogger("tokenkeep")

_RECHECK_SECONDS = 10  # no engine loads another model in less
_COMPARED_TEXT = "The quick brown fox, 12345 times: naïve 茶 🍵\n\tdef f(x): return x"


class Service:
    def __init__(self, engine: Engine, settings: ModelSettings, model: Model | None) -> None:
        self.engine = engine
        self.model = model
        self.facts: EngineFacts | None = None
        """None while the engine is not known to have our tokenizer. Nothing is generated then."""
        self._settings = settings
        self._identity = Probe(self._check_identity)
        self._health = Probe(engine.health)
        self._rechecks: asyncio.Task[None] | None = None

    @staticmethod
    def open(model_settings: ModelSettings, engine_settings: EngineSettings) -> "Service":
        if engine_settings.backend:
            import_transformers()
            model = Model(model_settings.model, model_settings) if model_settings.model else None
            return Service(SglangEngine(engine_settings), model_settings, model)
        model = Model(model_settings.model or DEFAULT_MODEL, model_settings)
        return Service(_local_engine(model), model_settings, model)

    async def start(self) -> ApiError | None:
        """Meet the engine if it is up, or return why it is not. Raises `CommandError` if it cannot be served."""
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

    async def check_health(self, *, briefly: bool) -> None:
        """If `briefly`, an answer that is slow to come is left for the next who asks, and the last one stands."""
        probes = self._identity, self._health
        await asyncio.gather(*(probe.wait_briefly() if briefly else probe.wait() for probe in probes))
        self._raise_unless_met()
        if self._health.failure:
            raise self._health.failure.with_traceback(None)

    def note(self, error: ApiError) -> None:
        """An engine that was down may come back with another model, so it has to be met anew."""
        if error.code == UNREACHABLE:
            self.facts = None

    async def close(self) -> None:
        if self._rechecks:
            self._rechecks.cancel()
        self._identity.cancel()
        self._health.cancel()
        await self.engine.close()

    def _raise_unless_met(self) -> None:
        if not self.facts:
            failure = self._identity.failure or engine_unavailable("the engine's tokenizer is being checked")
            raise failure.with_traceback(None)  # it is raised many times, and would keep every traceback

    async def _recheck_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            await self._identity.wait_briefly()

    async def _check_identity(self) -> None:
        """A failure to answer changes nothing that is known: a router that has lost one engine may still serve."""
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
            model = await self._meet(facts)
        except CommandError as error:
            self.facts = None
            raise ApiError(503, "engine_mismatch", str(error)) from None
        model.name = self._settings.served_model_name or facts.name or model.name
        model.context_length = self._settings.max_model_len or facts.context_length or model.context_length
        self.facts = facts

    async def _meet(self, facts: EngineFacts) -> Model:
        if not self.model:
            if not facts.tokenizer:
                raise CommandError(f"{self.engine} does not say which model it has: pass --model")
            self.model = await asyncio.to_thread(Model, facts.tokenizer, self._settings)
        if facts.tokenizer and facts.tokenizer != self.model.source:
            await _compare_tokenizers(self.model, self.engine, facts.tokenizer)
        return self.model


def _local_engine(model: Model) -> Engine:
    try:
        from .local import LocalEngine
    except ImportError:
        raise CommandError(
            "without --backend the model runs here, which needs PyTorch: install the `local` extra"
        ) from None
    return LocalEngine(model)


async def _compare_tokenizers(model: Model, engine: Engine, their_source: str) -> None:
    """With the wrong tokenizer, every reply would be fluent nonsense."""
    added = b" ".join(model.vocabulary.pieces[token] for token in sorted(model.vocabulary.added)[:256])
    text = _COMPARED_TEXT + added.decode()
    if await asyncio.to_thread(Path(their_source).is_dir):
        trust = model.settings.trust_remote_code
        tokenizer = await asyncio.to_thread(load_tokenizer, their_source, trust_remote_code=trust)
        theirs = tokenizer.encode(text, add_special_tokens=False)
    else:
        theirs = await engine.tokenize(text)
    if theirs is None:
        log.warning("The engine has %s, and cannot show whether that tokenizes as %s does", their_source, model.source)
    elif theirs != model.encoder.encode(text):
        raise CommandError(f"the tokenizer of {model.source} differs from the engine's, {their_source}: check --model")
