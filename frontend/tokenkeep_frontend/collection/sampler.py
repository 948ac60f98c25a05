"""From one sample to its row, through the same pipeline as a chat request."""

import asyncio
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.json import encode

from ..api.chat import CHAT, tool_calls
from ..api.tokenkeep_object import tokenkeep_object
from ..engines.service import Service
from ..errors import ApiError, CommandError
from ..model.defaults import EngineDefaults
from ..model.model import Model
from ..model.template import SAMPLE_QUESTION
from ..turns.generation import Generation
from ..turns.plan import Plan
from ..turns.planning import make_plan
from ..turns.turn import Turn
from .files import ENGINE_FLAGS, FORMAT, Row

ATTEMPTS = 8
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 15


class Sampler:
    def __init__(self, service: Service, model: Model, request: dict[str, Any], say: Callable[[str], None]) -> None:
        self.model = model
        self._service = service
        self._request = request
        self._say = say
        self._engine_model = model.name
        self._waiting = False
        try:
            trial = _plan_chat(model, {**request, "messages": [SAMPLE_QUESTION]})
        except ApiError as error:
            raise CommandError(f"no sample could be generated with these options: {error.message}") from None
        source, options = Path(model.source), model.options
        self.settings: dict[str, Any] = {
            "model": str(source.resolve()) if source.is_dir() else model.source,
            "engine's model": model.name if model.name != model.source else None,
            "model's vocabulary": _digest(encode(sorted(model.vocabulary.pieces.items()))),
            "chat template": _digest(model.template.source.encode()),
            **{
                name: getattr(options, name)
                for name in ("reasoning_parser", "tool_call_parser", "parser_path", "markers")
            },
            ENGINE_FLAGS: _engine_flags(model),
            "escape_special_tokens": model.settings.escape_special_tokens,
            **{f"sampling: {name}": value for name, value in (request | trial.sampling.distribution()).items()},
        }
        """All that decides what a row holds, but for the input."""

    def plan(self, fields: dict[str, Any], name: str, sample: int) -> Plan:
        """Each sample has a seed of its own, or an engine in deterministic mode would answer repeated ones alike."""
        key = _digest(f"{self._request['seed']} {name} {sample}".encode(errors="replace"))
        return _plan_chat(self.model, {**self._request, **fields, "seed": int(key[:7], 16)}, plan_id=key)

    async def generate(self, plan: Plan) -> Turn:
        """An engine that is down is waited for, and that uses up no attempt."""
        attempts = 0
        while True:
            try:
                await self._check_model()
                (turn,) = await Generation(plan).run(self._service.engine)
            except ApiError as error:
                if error.code in ("engine_key", "engine_mismatch"):
                    raise CommandError(error.message) from None
                self._service.note(error)
                if not error.retryable:
                    raise
                was_down = await self._wait_out_outage()
                # Breaking off counts even so, or a sample that kills the engine would do so for ever.
                if not was_down or error.code == "engine_fault":
                    attempts += 1
                    if attempts == ATTEMPTS:
                        raise
                    await asyncio.sleep(_wait(attempts - 1))
            else:
                return turn

    async def _wait_out_outage(self) -> bool:
        """Returns whether there was one."""
        checks = 0
        while True:
            try:
                await self._service.check_health(briefly=False)
                break
            except ApiError as error:
                if error.code == "engine_mismatch":
                    raise CommandError(error.message) from None
                if not self._waiting:
                    self._say(f"Waiting for the engine: {error.message}")
                self._waiting = True
                await asyncio.sleep(min(_wait(checks), 5))
                checks += 1
        self._waiting = False
        return checks > 0

    async def _check_model(self) -> None:
        """One dataset must not have rows of two models."""
        model = await self._service.ready()
        if model is not self.model:
            raise CommandError("the engine came back with another template, revision or sampling defaults")
        if model.name != self._engine_model:
            raise CommandError(f"the engine came back with the model {model.name}, not {self._engine_model}")


def row_of(turn: Turn, sample: int, sample_id: str, *, with_logprobs: bool) -> Row:
    prompt, read = turn.prompt_ids, turn.output
    return Row(
        sample_id=sample_id,
        input_ids=prompt + read.ids,
        loss_mask=[0] * len(prompt) + [1] * len(read.ids),
        output_ids=read.ids,
        prompt_tokens=len(prompt),
        completion_tokens=len(read.ids),
        finish_reason=read.finish.reason,
        reasoning=read.reasoning,
        content=read.content,
        logprobs=read.logprobs if with_logprobs else None,
        tool_calls=encode(tool_calls(turn)).decode(),
        tokenkeep=encode({"format": FORMAT, "sample": sample, **tokenkeep_object(read.finish)}).decode(),
    )


def _engine_flags(model: Model) -> dict[str, Any] | None:
    """Its template and sampling defaults show in other settings."""
    if model.engine_defaults == EngineDefaults():
        return None
    return {"revision": model.engine_defaults.revision, "template variables": model.template.defaults}


def _plan_chat(model: Model, body: dict[str, Any], plan_id: str | None = None) -> Plan:
    return make_plan(model, CHAT.read(body).ask(), plan_id)


def _wait(failures: int) -> float:
    return float(min(_FIRST_WAIT * 2 ** min(failures, 10), _LONGEST_WAIT))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
