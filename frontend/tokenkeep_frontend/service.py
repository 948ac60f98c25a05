"""An engine and the model that goes with it, which may both come up after we do."""

import asyncio
import logging
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .engines.base import EngineFacts
from .engines.client import UNREACHABLE
from .engines.sglang import SglangEngine
from .errors import ApiError, CommandError
from .model import Model, load_tokenizer
from .settings import DEFAULT_MODEL, EngineSettings, ModelSettings

if TYPE_CHECKING:
    from .engines.local import LocalEngine

log = logging.getLogger("tokenkeep")

_TRUST_SECONDS = 10  # no engine loads another model in less
_COMPARED_TEXT = "The quick brown fox, 12345 times: naïve 茶 🍵\n\tdef f(x): return x"


class Service:
    def __init__(self, model: ModelSettings, engine: EngineSettings) -> None:
        self.model: Model | None = None
        self.engine: SglangEngine | LocalEngine
        self._settings = model
        self._facts: EngineFacts | None = None
        self._trusted_until = 0 if engine.backend else math.inf
        self._introduction: asyncio.Task[None] | None = None
        self._health: asyncio.Task[None] | None = None
        if model.model or not engine.backend:
            self.model = Model(model.model or DEFAULT_MODEL, model)
        self.engine = SglangEngine(engine) if engine.backend else _local_engine(self.model)

    async def start(self) -> ApiError | None:
        """Meet the engine if it is up, or return why it is not. Raises `CommandError` if it cannot be served."""
        try:
            if isinstance(self.engine, SglangEngine):
                await self._introduce()
                await self.engine.learn_streaming_mode()
        except ApiError as error:
            if error.code == "engine_key":
                raise CommandError(error.message) from None
            return error
        return None

    async def ready(self) -> Model:
        """The model, once the engine has been seen to have it too."""
        if time.monotonic() >= self._trusted_until:
            if not self._introduction or self._introduction.done():
                self._introduction = asyncio.create_task(self._introduce())
            try:
                await asyncio.shield(self._introduction)
            except CommandError as error:
                self._facts = None
                raise ApiError(503, "engine_mismatch", str(error)) from None
            except ApiError as error:
                # A router that has lost one engine may fail this question, and still serve.
                if not self._facts or error.code == UNREACHABLE:
                    raise
        assert self.model
        return self.model

    async def check_health(self) -> None:
        """All who ask meanwhile share one question to the engine, since it costs the engine a token."""
        if isinstance(self.engine, SglangEngine):
            if not self._health or self._health.done():
                self._health = asyncio.create_task(self._examine(self.engine))
            await asyncio.shield(self._health)

    def note(self, error: ApiError) -> None:
        """An engine that was down may come back with another model."""
        if error.code == UNREACHABLE:
            self._trusted_until = 0

    async def close(self) -> None:
        if isinstance(self.engine, SglangEngine):
            await self.engine.close()

    async def _examine(self, engine: SglangEngine) -> None:
        self._trusted_until = 0
        await self.ready()
        await engine.check_health()

    async def _introduce(self) -> None:
        assert isinstance(self.engine, SglangEngine)
        settings, facts = self._settings, await self.engine.facts()
        if not self.model:
            if not facts.tokenizer:
                raise CommandError(f"{self.engine} does not say which model it has: pass --model")
            self.model = await asyncio.to_thread(Model, facts.tokenizer, settings)
        if facts != self._facts:
            await _compare_tokenizers(self.model, self.engine, facts)
            self.model.name = settings.served_model_name or facts.name or self.model.name
            self.model.context_length = settings.max_model_len or facts.context_length or self.model.context_length
        self._facts, self._trusted_until = facts, time.monotonic() + _TRUST_SECONDS


def _local_engine(model: Model | None) -> "LocalEngine":
    try:
        from .engines.local import LocalEngine
    except ImportError:
        raise CommandError(
            "without --backend the model runs here, which needs PyTorch: install the `local` extra"
        ) from None
    assert model
    return LocalEngine(model)


async def _compare_tokenizers(model: Model, engine: SglangEngine, facts: EngineFacts) -> None:
    """With the wrong tokenizer, every reply would be fluent nonsense."""
    if not facts.tokenizer or facts.tokenizer == model.source:
        return
    added = b" ".join(model.vocabulary.pieces[token] for token in sorted(model.vocabulary.added)[:256])
    text = _COMPARED_TEXT + added.decode()
    if await asyncio.to_thread(Path(facts.tokenizer).is_dir):
        trust = model.settings.trust_remote_code
        tokenizer = await asyncio.to_thread(load_tokenizer, facts.tokenizer, trust_remote_code=trust)
        theirs = tokenizer.encode(text, add_special_tokens=False)
    else:
        theirs = await engine.tokenize(text)
    if theirs is None:
        log.warning(
            "The engine has %s, and cannot show whether that tokenizes as %s does", facts.tokenizer, model.source
        )
    elif theirs != model.encoder.encode(text):
        raise CommandError(
            f"the tokenizer of {model.source} differs from the engine's, {facts.tokenizer}: check --model"
        )
