"""The trainer's routes: open, read, finish, list and remove episodes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.json import encode

from ..api.body import convert, decode_request
from ..api.overrides import read_overrides, sets_all_sampling
from ..core.messages import without_nulls
from ..engines.base import Fetch
from ..engines.service import Service
from ..episodes.as_json import describe, episode_as_json
from ..episodes.as_safetensors import episode_as_safetensors
from ..episodes.continuing import with_columns
from ..episodes.records import Columns, Episode, Limits, Selection, Settings, Status, Verdict
from ..episodes.store import not_found
from ..errors import bad_request
from ..generation.planning import check_fetch
from ..pacing.pieces import Encoded
from ..settings import ServerSettings
from . import keys
from .episodes import POLL_SECONDS, Episodes, episode_id
from .http import JSON, Exchange, in_thread
from .routing import Route

Body = TypeVar("Body", bound=Struct)

Group = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"^[^\x00]*$")]

_COLUMNS = {"top_logprobs": "columns.top_logprobs", "return_routed_experts": "columns.routed_experts"}
_FOR_SAMPLES = ThreadPoolExecutor(1, "tokenkeep-samples")
"""Samples are built on their own thread: a whole batch may finish at once, and must not delay other episodes' turns."""


class _Opening(Struct, forbid_unknown_fields=True):
    sampling: dict[str, Any] = {}
    columns: Columns = Columns()
    keep_reasoning: bool = True
    group: Group | None = None
    limits: Limits = Limits()
    metadata: Any = None


class _Listing(Struct, forbid_unknown_fields=True):
    group: Group | None = None
    status: Status | None = None
    after: str = ""
    cursor: Annotated[int, Meta(ge=0, le=1 << 53)] | None = None
    wait: Annotated[float, Meta(ge=0, le=300)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class _Reading(Struct, forbid_unknown_fields=True):
    format: Literal["json", "safetensors"] = "json"


class Trainer:
    def __init__(self, episodes: Episodes, service: Service, settings: ServerSettings) -> None:
        self._episodes = episodes
        self._store = episodes.store
        self._service = service
        self._settings = settings

    def routes(self) -> list[Route]:
        handlers = [
            ("GET", "/episodes", self._list),
            ("POST", "/episodes", self._open),
            ("PUT", "/episodes/{episode}", self._put),
            ("GET", "/episodes/{episode}", self._get),
            ("DELETE", "/episodes/{episode}", self._delete),
            ("POST", "/episodes/{episode}/finish", self._finish),
        ]
        return [Route(*handler, is_trainers=True) for handler in handlers]

    async def _list(self, exchange: Exchange) -> None:
        asked = convert(exchange.query(), _Listing)
        if asked.cursor is None and asked.wait:
            raise bad_request("wait", "this needs a cursor: 0 is the start")
        if asked.cursor is not None and (asked.after or asked.status == "open"):
            raise bad_request("cursor", "this follows finished episodes, so it takes neither `after` nor status=open")
        await exchange.body(self._settings.max_body_bytes, self._settings.client_timeout)
        episodes = await exchange.while_connected(self._listed(asked))
        data = [_entry(episode) for episode in episodes[: asked.limit]]
        page = {"data": data, "has_more": len(episodes) > asked.limit, "last_id": data[-1]["id"] if data else None}
        if asked.cursor is not None:
            page["cursor"] = data[-1]["cursor"] if data else asked.cursor
        await exchange.respond(200, encode(page))

    async def _listed(self, asked: _Listing) -> list[Episode]:
        """A page of episodes, plus one if there are more. An empty page is polled for up to `wait` seconds."""
        selection = Selection(group=asked.group, status=asked.status, after=asked.after, cursor=asked.cursor)
        deadline = time.monotonic() + asked.wait
        while True:
            episodes = await asyncio.to_thread(self._store.page, selection, asked.limit + 1)
            if episodes or time.monotonic() >= deadline:
                return episodes
            await asyncio.sleep(POLL_SECONDS)

    async def _open(self, exchange: Exchange) -> None:
        (wanted, key), body = keys.new_episode(), await self._body(exchange, _Opening)
        settings = self._settings_of(exchange, body)
        episode = await self._episodes.write(lambda: self._store.put(wanted, settings, body.metadata, opens=True))
        empty = {"settings": settings, "errors": [], "samples": []}
        await exchange.respond(200, encode(describe(episode) | {"api_key": key} | empty))

    async def _put(self, exchange: Exchange) -> None:
        wanted, body = episode_id(exchange), await self._body(exchange, _Opening)
        reading, settings = convert(exchange.query(), _Reading), self._settings_of(exchange, body)
        opens = not keys.is_issued(wanted)
        await self._episodes.write(lambda: self._store.put(wanted, settings, body.metadata, opens=opens))
        await self._respond(exchange, reading)

    def _settings_of(self, exchange: Exchange, body: _Opening) -> Settings:
        model = self._service.model
        if model:
            exchange.names = _COLUMNS
            check_fetch(model, with_columns(Fetch(alternatives=body.columns.top_logprobs), body.columns))
        sampling = read_overrides(body.sampling, model) if body.sampling else {}
        has_no_cut = sets_all_sampling(sampling) and sampling.get("top_k", -1) < 1 and sampling.get("temperature") != 0
        if body.columns.sampling_mask and has_no_cut:
            raise bad_request("columns.sampling_mask", "a mask needs a top_k: put one in sampling")
        return Settings(
            sampling=sampling,
            columns=body.columns,
            keep_reasoning=body.keep_reasoning,
            group=body.group,
            limits=body.limits,
        )

    async def _get(self, exchange: Exchange) -> None:
        await self._episodes.store_errors()
        await self._respond(exchange, convert(exchange.query(), _Reading))

    async def _delete(self, exchange: Exchange) -> None:
        wanted = episode_id(exchange)
        await self._episodes.write(lambda: self._store.delete(wanted))
        await exchange.respond(200, encode({"id": wanted, "deleted": True}))

    async def _finish(self, exchange: Exchange) -> None:
        wanted, body = episode_id(exchange), await self._body(exchange, Verdict)
        reading = convert(exchange.query(), _Reading)
        await self._episodes.store_errors()
        await self._episodes.write(lambda: self._store.finish(wanted, body))
        await self._respond(exchange, reading)

    async def _respond(self, exchange: Exchange, reading: _Reading) -> None:
        wanted, is_json = episode_id(exchange), reading.format == "json"

        def read() -> Encoded:
            tree = self._store.tree(wanted)
            if tree is None:
                raise not_found(wanted)
            return episode_as_json(tree) if is_json else episode_as_safetensors(tree)

        body = await in_thread(read, _FOR_SAMPLES)
        await exchange.respond(200, body, JSON if is_json else "application/octet-stream")

    async def _body(self, exchange: Exchange, kind: type[Body]) -> Body:
        data = await exchange.body(self._settings.max_body_bytes, self._settings.client_timeout)
        body = await exchange.offload(partial(decode_request, data or b"{}", kind.__struct_fields__))
        return convert(without_nulls(body), kind)


def _entry(episode: Episode) -> dict[str, Any]:
    return describe(episode) | {"created": episode.created, "updated": episode.updated, "cursor": episode.finished}
