"""The engine's client and the service, in this process, over the scripted SGLang."""

import asyncio
import threading

import pytest

from support import models
from support.engine import Engine, Script
from tokenkeep import Step
from tokenkeep_frontend.engines import service as service_module
from tokenkeep_frontend.engines.base import Job, Prompt
from tokenkeep_frontend.engines.service import Service
from tokenkeep_frontend.engines.sglang.engine import SglangEngine
from tokenkeep_frontend.engines.sglang.gathering import Gatherer
from tokenkeep_frontend.engines.traffic import Traffic, TrafficBoard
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


def generate(engine, sink, *, others=0, settings=(), **job):
    """Beside so many streams of another worker."""

    async def run():
        board = TrafficBoard(2)
        board.write(Traffic(streams=others))
        board.take_row(1)
        client = SglangEngine(EngineSettings(backend=engine.url, **dict(settings)), board)
        await client.facts()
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


@pytest.mark.parametrize(
    ("others", "settings", "interval"),
    [
        (0, {}, None),
        (63, {}, None),
        (64, {}, 6),
        (64, {"gather_ms": 20}, 2),
        (1023, {}, 8),
        (10_000, {}, 16),
        (1023, {"gather_ms": 0}, None),
        (1023, {"stream_interval": 1}, 1),
    ],
)
def test_the_streams_of_all_workers_decide_the_size_of_events(engine, others, settings, interval):
    engine.play(Script(IDS))
    assert generate(engine, Sink(), others=others, settings=settings).ids == IDS
    assert engine.requests[-1]["sampling_params"].get("stream_interval") == interval


def test_small_events_are_read_together_under_load(engine):
    sink, ids = Lockstep(), [7] * 100
    engine.play(Script(ids, pause=0.002, gate=sink.gate))
    generate(engine, sink, others=100, settings={"stream_interval": 1, "gather_ms": 500})
    assert sink.ids == ids and sink.steps[0] == [7] and len(sink.steps) < 20


def test_a_stream_with_stop_strings_is_never_paused(engine):
    engine.play(Script(IDS, pause=0.01))
    settings = {"stream_interval": 1, "gather_ms": 3_600_000}
    assert generate(engine, Sink(), others=100, settings=settings, has_stops=True).ids == IDS


@pytest.mark.parametrize(("version", "interval"), [("0.5.18", None), ("0.5.23", 6), ("0.0.0", 6)])
def test_an_old_engine_is_not_asked_for_larger_events(engine, version, interval):
    engine.settings["version"] = version
    engine.play(Script(IDS))
    generate(engine, Sink(), others=100)
    assert engine.requests[-1]["sampling_params"].get("stream_interval") == interval


def test_a_stream_that_is_paused_does_not_time_out(engine):
    sink = Lockstep()
    engine.play(Script(IDS, pause=0.01, gate=sink.gate))
    assert (
        generate(engine, sink, others=100, settings={"stream_interval": 1, "gather_ms": 1500, "idle_timeout": 1}).ids
        == IDS
    )


def test_a_long_reply_is_pushed_in_slices(engine):
    engine.play(Script([7] * 5000, "length"))
    assert list(map(len, generate(engine, Sink(), stream=False).steps)) == [2048, 2048, 904]


@pytest.mark.parametrize(
    ("loads", "active"),
    [
        ([(64, 3200, 0.5)], False),
        ([(65, 0, 0)], True),
        ([(32, 5000, 0.2)], True),
        ([(32, 1000, 0.9)], True),
        ([(32, 1000, 0.9), (32, 1000, 0.5)], True),
        ([(32, 1000, 0.9), (32, 1000, 0.2)], False),
        ([(3, 10_000, 1.0)], False),
    ],
)
def test_gathering_follows_the_load(loads, active):
    gatherer = Gatherer(0.1, TrafficBoard())
    for streams, tokens_a_second, cores in loads:
        gatherer.note(Traffic(streams, tokens_a_second), cores)
    assert gatherer.active == active


def test_a_worker_that_takes_a_dead_ones_place_clears_its_load():
    board = TrafficBoard(2)
    board.write(Traffic(1, 2))
    board.take_row(1)
    board.write(Traffic(10, 20))
    assert board.total() == (11, 22)
    board.take_row(1)
    assert board.total() == (1, 2)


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
