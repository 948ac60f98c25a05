"""SGLang as an `Engine`."""

import asyncio
import secrets
from typing import Any

from msgspec.json import encode

from ...errors import engine_fault, engine_timeout
from ...settings import EngineSettings
from ..base import EngineFacts, Job, Sampling, Sink
from .address import Address
from .connection import READ_SIZE, Connection
from .control import Control
from .events import EventReader
from .gathering import Gatherer
from .pool import Pool
from .refusals import refusal_in_body
from .relay import Relay


class SglangEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self.gatherer = Gatherer(settings.gather_ms / 1000)
        self._settings = settings
        self._address = Address(settings.backend or "", settings.backend_api_key)
        self._pool = Pool(self._address, settings)
        self._control = Control(self._address, settings)

    def __str__(self) -> str:
        return f"SGLang at {self._address.url}"

    async def generate(self, job: Job, sink: Sink) -> None:
        # An abort ends every request whose ID starts with the one given, so all are random and of one length.
        rid = secrets.token_hex(16)
        try:
            await self._generate(job, rid, sink)
        except TimeoutError:
            raise engine_timeout() from None
        except ConnectionError as error:
            raise engine_fault(f"broke off: {error}") from None
        except asyncio.CancelledError:
            if not job.stream:  # SGLang takes seconds to notice that this kind of request was hung up on
                self._control.abort_soon(rid)
            raise

    async def facts(self) -> EngineFacts:
        return await self._control.facts()

    async def tokenize(self, text: str) -> list[int] | None:
        return await self._control.tokenize(text)

    async def health(self) -> None:
        await self._control.health()

    async def close(self) -> None:
        await self._control.close()
        self._pool.close()

    async def _generate(self, job: Job, rid: str, sink: Sink) -> None:
        reader = EventReader(job, rid)
        connection = await self._pool.post(self._body(job, rid), streamed=job.stream)
        try:
            if connection.status != 200:
                raise refusal_in_body(connection.status, await _read_error(connection))
            relay = Relay(job, connection, reader, sink, self.gatherer)
            if job.stream:
                with self.gatherer.counting_stream():
                    await relay.stream()
            else:
                await relay.whole()
        finally:
            connection.release(reusable=reader.finished)

    def _body(self, job: Job, rid: str) -> list[bytes]:
        """In parts, so that choices share one copy of their prompt."""
        sampling = sampling_params(job.sampling)
        if job.stream and self._settings.stream_interval:
            sampling["stream_interval"] = self._settings.stream_interval
        body = {"rid": rid, "sampling_params": sampling, "stream": job.stream}
        if job.fetch.logprobs:
            body |= {"return_logprob": True, "top_logprobs_num": job.fetch.alternatives}
            body["logprob_start_len"] = 0 if job.fetch.prompt_scores else -1
        return [b'{"input_ids":', job.prompt.json, b"," + encode(body)[1:]]


def sampling_params(sampling: Sampling) -> dict[str, Any]:
    # Left out, `max_new_tokens` would be 128.
    params: dict[str, Any] = {**sampling.distribution(), "max_new_tokens": sampling.max_tokens}
    if sampling.seed is not None:
        params["sampling_seed"] = sampling.seed
    if sampling.grammar:
        params[sampling.grammar.kind] = sampling.grammar.source
    off_unless_set = {
        "min_new_tokens": sampling.min_tokens,
        "stop_token_ids": sampling.stop_token_ids,
        "ignore_eos": sampling.ignore_eos,
        "logit_bias": sampling.logit_bias,
    }
    return params | {name: value for name, value in off_unless_set.items() if value}


async def _read_error(connection: Connection) -> bytes:
    body = b""
    while len(body) < READ_SIZE and (data := await connection.read()):
        body += data
    return body
