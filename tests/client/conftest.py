import asyncio
from contextlib import contextmanager

import httpx
import pytest
from aiohttp import web

from support import models
from support.engine import Loopback, Script
from support.episodes import HELLO, answering
from support.processes import LOOPBACK, serving
from support.vision import VisionEngine, vision_model
from tokenkeep.client import AsyncClient, Client

KEY = "the-trainers-key"


class Blocking:
    """An `AsyncClient`, or its rollout, with the manners of the plain one. So one test serves both."""

    def __init__(self, inner, run):
        self._inner, self._run = inner, run

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if not callable(found):
            return found
        adapt = {"episode": self._block, "paused": self._block, "feed": self._items}.get(name, self._run)
        return lambda *arguments, **options: adapt(found(*arguments, **options))

    @contextmanager
    def _block(self, manager):
        entered = self._run(manager.__aenter__())
        try:
            yield Blocking(entered, self._run)
        except BaseException as error:
            if not self._run(manager.__aexit__(type(error), error, error.__traceback__)):
                raise
        else:
            self._run(manager.__aexit__(None, None, None))

    def _items(self, iterator):
        return iter(lambda: self._run(anext(iterator, None)), None)


class Proxy(Loopback):
    """It stands before the server, and each request takes the next of its `faults`."""

    def __init__(self, target):
        super().__init__()
        self.http, self.faults = httpx.Client(base_url=target, timeout=60, **LOOPBACK), []

    async def _handle(self, request):
        self.paths.append(request.path)
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return web.json_response({"error": {"message": "the store is away", "code": "away"}}, status=fault)
        if fault == "page":
            return web.Response(status=403, text=f"<h1>Refused</h1>\n{request.headers['authorization']}")
        if fault == "other":
            return web.Response(text="Welcome!")
        if fault == "slow":
            await asyncio.sleep(0.2)
        body, headers = await request.read(), {"authorization": request.headers["authorization"]}
        answer = await asyncio.to_thread(
            self.http.request, request.method, request.path_qs, content=body, headers=headers
        )
        response = web.StreamResponse(status=answer.status_code)
        if fault != "drop":
            await response.prepare(request)
            await response.write(answer.content[:-9] if fault == "cut" else answer.content)
        if fault in ("drop", "cut"):
            request.transport.close()
        return response


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr("tokenkeep.client.server._FIRST_DELAY", 0.002)


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    """Its model has experts and takes images."""
    with VisionEngine(models.with_experts(vision_model(tmp_path_factory.mktemp("model")))) as engine:
        yield engine


@pytest.fixture(scope="package")
def keeping(scripted, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "episodes.db"
    with serving("--backend", scripted.url, "--episodes", store, "--trainer-key", KEY) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture
def proxy(keeping):
    with Proxy(keeping.url) as proxy, proxy.http:
        yield proxy


@pytest.fixture(params=["plain", "async"])
def connect(request):
    """Makes a client of either kind."""
    loop, closers = asyncio.new_event_loop(), []

    def connect(url, key=KEY, **options):
        if request.param == "plain":
            client = Client(url, key, **options)
            closers.append(client.close)
        else:
            client = Blocking(AsyncClient(url, key, **options), loop.run_until_complete)
            closers.append(client.aclose)
        return client

    yield connect
    for close in closers:
        close()
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


@pytest.fixture
def client(connect, keeping):
    return connect(keeping.url)


@pytest.fixture
def plain(keeping):
    with Client(keeping.url, KEY) as client:
        yield client


@pytest.fixture
def chat(keeping, scripted):
    """One turn of a harness. It gives the messages with the reply."""

    def chat(rollout, messages=HELLO, text="tea", status=200, headers=None, **fields):
        ids = keeping.post("/tokenize", prompt=answering(text), add_special_tokens=False).json()["tokens"]
        scripted.play(Script(ids, version=scripted.version or "default"))
        headers = {"authorization": f"Bearer {rollout.api_key}"} | (headers or {})
        url = f"{rollout.base_url}/chat/completions"
        response = keeping.http.post(url, json={"messages": messages, **fields}, headers=headers)
        assert response.status_code == status, response.text
        return [*messages, *(choice["message"] for choice in response.json().get("choices", []))]

    return chat
