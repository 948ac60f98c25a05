"""The engine's client and the service, in this process, over the scripted SGLang."""

import asyncio
import threading
from contextlib import ExitStack

import pytest

from support import models
from support.engine import Engine, Script
from tokenkeep import Step
from tokenkeep_frontend.engines import service as service_module
from tokenkeep_frontend.engines.base import Job, Prompt
from tokenkeep_frontend.engines.service import Service
from tokenkeep_frontend.engines.sglang.engine import SglangEngine
from tokenkeep_frontend.engines.sglang.relay import Gatherer
from tokenkeep_frontend.errors import ApiError
from tokenkeep_frontend.settings import EngineSettings, ModelSettings

IDS = [11, 12, 13, 14, 15]


class Sink:
    def __init__(self):
        self.finished, self.ids, self.steps, self.tasks = False, [], [], []

    def push(self, step):
        self.finished = bool(step.finish)
        self.ids += step.ids
        self.steps.append(step.ids)
        self.tasks.append(asyncio.current_task())
        return True

    def push_token(self, token, logprob):
        return self.push(Step([token]))

    async def drain(self):
        pass


def generate(engine, sink, *, gathering=False, **job):
    async def run():
        client = SglangEngine(EngineSettings(backend=engine.url, gather_ms=3_600_000))
        client.gatherer.active, client.gatherer.note_load = gathering, lambda _: None
        await client.generate(Job(prompt=Prompt([1]), **{"stream": True, **job}), sink)
        await client.close()

    asyncio.run(asyncio.wait_for(run(), 60))
    return sink


class Lockstep(Sink):
    """Lets the engine go on only once the first step is here."""

    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def push(self, step):
        self.gate.set()
        return super().push(step)


def test_steps_after_the_first_reach_the_sink_in_no_task(engine):
    sink = Lockstep()
    engine.play(Script(IDS, pause=0.01, gate=sink.gate))
    generate(engine, sink)
    assert sink.ids == IDS and set(sink.tasks[1:]) == {None}


def test_gathering_delays_neither_a_streams_first_token_nor_its_end(engine):
    sink = Lockstep()
    engine.play(Script(IDS, pause=0.01, gate=sink.gate))
    assert generate(engine, sink, gathering=True).steps == [IDS[:1], IDS[1:]]


@pytest.mark.parametrize(
    ("gathering", "urgent", "interval"), [(True, False, 4), (True, True, None), (False, False, None)]
)
def test_a_busy_worker_asks_for_larger_events(engine, gathering, urgent, interval):
    engine.play(Script(IDS))
    assert generate(engine, Sink(), gathering=gathering, urgent=urgent).ids == IDS
    assert engine.requests[-1]["sampling_params"].get("stream_interval") == interval


def test_a_stream_with_stop_strings_never_gathers(engine):
    class Stopping(Lockstep):
        def push(self, step):
            super().push(step)
            self.finished = IDS[-1] in step.ids

    sink = Stopping()
    engine.play(Script(IDS, "hang", gate=sink.gate))
    assert generate(engine, sink, gathering=True, urgent=True).ids == IDS


def test_a_long_reply_is_pushed_in_slices(engine):
    engine.play(Script([7] * 5000, "length"))
    assert list(map(len, generate(engine, Sink(), stream=False).steps)) == [2048, 2048, 904]


@pytest.mark.parametrize(
    ("streams", "loads", "active"),
    [(64, [0.5], False), (64, [0.9], True), (64, [0.9, 0.5], True), (64, [0.9, 0.2], False), (3, [1.0], False)],
)
def test_gathering_follows_the_load(streams, loads, active):
    gatherer = Gatherer(0)
    with ExitStack() as stack:
        for _ in range(streams):
            stack.enter_context(gatherer.counting_stream())
        for load in loads:
            gatherer.note_load(load)
    assert gatherer.active == active


def with_service(engine, model, use):
    async def run():
        service = Service.open(ModelSettings(model=model.source), EngineSettings(backend=engine.url))
        try:
            assert await service.start() is None
            await use(service)
        finally:
            await service.close()

    asyncio.run(run())


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def test_no_request_waits_for_a_recheck_that_hangs(folder, model, monkeypatch):
    monkeypatch.setattr(service_module, "_RECHECK_SECONDS", 0.01)

    async def use(service):
        engine.hanging = {"/model_info"}
        await until(lambda: engine.hung)
        with pytest.raises(StopIteration):  # it returns without once being suspended
            service.ready().send(None)

    with Engine(folder) as engine:
        with_service(engine, model, use)


def test_an_engine_whose_server_info_hangs_is_served(folder, model, monkeypatch):
    monkeypatch.setattr("tokenkeep_frontend.engines.sglang.server._SERVER_INFO_TIMEOUT", 0.01)
    with Engine(folder) as engine:
        engine.hanging = {"/server_info"}
        with_service(engine, model, Service.ready)


def test_another_model_at_the_same_path_is_caught(model):
    async def use(service):
        engine.name, engine.tokenize = "another", lambda text: list(text.encode())
        with pytest.raises(ApiError, match="differs from the engine's"):
            await service.check_health(briefly=False)

    with Engine("/far/away", tokenize=model.encode) as engine:
        with_service(engine, model, use)


def test_health_answers_from_what_is_known_while_the_engine_hangs(folder, model, monkeypatch):
    monkeypatch.setattr("tokenkeep_frontend.engines.sglang.server._TIMEOUT", 3600)

    async def use(service):
        engine.hanging = {"/model_info"}
        await asyncio.wait_for(service.check_health(briefly=True), 60)
        await until(lambda: engine.hung == 2)

    with Engine(folder) as engine:
        with_service(engine, model, use)


def test_an_engine_that_is_swapped_while_no_request_comes_is_caught(folder, model, tmp_path, monkeypatch):
    monkeypatch.setattr(service_module, "_RECHECK_SECONDS", 0.01)

    async def use(service):
        engine.model = str(models.sentencepiece(tmp_path))
        await until(lambda: service.facts is None)
        with pytest.raises(ApiError, match="differs from the engine's"):
            await service.ready()

    with Engine(folder) as engine:
        with_service(engine, model, use)


@pytest.mark.parametrize(("lacking", "raised"), [("getpeername", ApiError), ("other", AttributeError)])
def test_a_connection_that_is_reset_as_it_opens_is_an_unreachable_engine(monkeypatch, lacking, raised):
    """The race is too narrow to stage, so this raises what anyio does on uvloop."""
    monkeypatch.setattr("httpx.AsyncClient.request", lambda *_, **__: getattr(None, lacking))
    with pytest.raises(raised):
        asyncio.run(SglangEngine(EngineSettings(backend="http://127.0.0.1:9")).facts())
