"""The server's socket, and the workers that answer on it."""

import asyncio
import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import uvicorn
import uvloop
from msgspec.structs import replace

from ..engines.service import Service
from ..engines.traffic import TrafficBoard
from ..episodes.opening import open_store
from ..episodes.store import fingerprint
from ..errors import ApiError, CommandError, or_fail
from ..model.imports import prepare_imports
from ..model.memory import release_freed_memory, tune_allocator
from ..settings import Settings
from .app import App
from .banner import banner
from .metrics import SHARED_FOLDER
from .protocol import protocol_with_timeout
from .sources import Live, Replayed
from .supervisor import supervise
from .trainer_key import with_trainer_key

_BACKLOG = 4096
_LONGEST_TEMPORARY_PATH = 58  # the folder holds Unix sockets, whose paths have at most 103 bytes
_KEEP_ALIVE = 75  # longer than clients keep a connection, so that it is they who close it


def serve(settings: Settings) -> None:
    _prepare_process(settings)
    if settings.server.record:
        with or_fail(f"cannot create --record {settings.server.record}"):
            Path(settings.server.record).mkdir(parents=True, exist_ok=True)
    if settings.server.episodes:  # The store is created once here, and a bad one fails before the model loads.
        with closing(open_store(settings.server.episodes, writable=True)) as store, or_fail(kind=ApiError):
            server = replace(settings.server, first_revision=store.control()[0].revision)
        settings = replace(settings, server=with_trainer_key(server))
    host, port = settings.server.host, settings.server.port
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        # A taken port is reported before the model loads, and connections are refused until it has.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with or_fail(f"cannot listen on {host}:{port}"):
            listener.bind((host, port))
        if settings.server.workers == 1:
            uvloop.run(_work(settings, listener, None, TrafficBoard()))
            return
        greeting = _check_apart(settings, listener.getsockname()[1])
        listener.listen(_BACKLOG)  # a client that follows the banner waits for the first worker
        print(greeting, flush=True)
        parent = None if len(tempfile.gettempdir()) < _LONGEST_TEMPORARY_PATH else "/tmp"
        with tempfile.TemporaryDirectory(prefix="tokenkeep-", dir=parent) as folder:
            os.environ[SHARED_FOLDER] = folder
            work = partial(_worker, settings, listener, Path(folder), TrafficBoard(settings.server.workers))
            supervise(work, settings.server.workers, on_stop=listener.close)


def _prepare_process(settings: Settings) -> None:
    prepare_imports(settings.model, settings.engine)
    log = logging.getLogger("tokenkeep")
    log.addHandler(handler := logging.StreamHandler(sys.stderr))
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.setLevel(logging.INFO)
    log.propagate = False
    # While a thread builds a prompt, each of the event loop's callbacks waits this long for the interpreter's lock.
    sys.setswitchinterval(0.0005)
    tune_allocator()
    with suppress(ValueError, OSError):  # each choice in flight is a connection
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


async def _open_source(
    settings: Settings, board: TrafficBoard | None = None
) -> tuple[Live | Replayed, ApiError | None]:
    """The source of answers, and the error from its engine if that is not up."""
    if settings.server.replay:
        return Replayed(Path(settings.server.replay)), None
    service = Service.open(settings.model, settings.engine, board)
    try:
        return Live(service), await service.start()
    except CommandError:
        await service.close()
        raise


def _check_apart(settings: Settings, port: int) -> str:
    """Load the model once in a child process, to find any error that every worker would hit. Returns the banner.

    A child does this so that the supervisor never holds the tokenizer in memory.
    """
    ours, theirs = multiprocessing.Pipe(duplex=False)
    checker = multiprocessing.get_context("spawn").Process(target=_check, args=(settings, port, theirs), daemon=True)
    checker.start()
    theirs.close()
    try:
        outcome: str | CommandError = ours.recv()
    except EOFError:
        outcome = CommandError("the process that loads the model ended unexpectedly")
    checker.join()
    if isinstance(outcome, CommandError):
        raise outcome
    return outcome


def _check(settings: Settings, port: int, supervisor: Connection) -> None:
    async def check() -> None:
        source, absence = await _open_source(settings)
        supervisor.send(banner(source, settings.server, port, absence))
        if source.service:
            await source.service.close()

    _prepare_process(settings)
    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            uvloop.run(check())
        except CommandError as error:
            supervisor.send(error)


def _worker(settings: Settings, listener: socket.socket, folder: Path, board: TrafficBoard, number: int) -> None:
    _prepare_process(settings)
    board.take_row(number)
    with suppress(KeyboardInterrupt):
        uvloop.run(_work(settings, listener, folder, board))


async def _work(settings: Settings, listener: socket.socket, shared_folder: Path | None, board: TrafficBoard) -> None:
    """Run one worker. `shared_folder` is None if there are no other workers."""
    source, absence = await _open_source(settings, board)
    if settings.server.episodes and source.service and source.service.model:
        # This fills a cache now, which would otherwise stall streams during the first turn.
        fingerprint(source.service.model.vocabulary)
    app = App(source, settings.server, shared_folder)
    config = uvicorn.Config(
        app,
        http=protocol_with_timeout(settings.server.client_timeout),
        ws="none",
        lifespan="off",
        proxy_headers=False,
        access_log=False,
        log_level="warning",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=round(settings.server.drain_timeout),
    )
    server = _Server(config, app)
    if parent := multiprocessing.parent_process():  # a worker does not outlive its supervisor
        asyncio.get_running_loop().add_reader(parent.sentinel, server.orphaned, parent.sentinel)
    gc.collect()
    release_freed_memory()  # the model may have been loaded a second time, to follow the engine's flags
    gc.freeze()  # a full collection would walk the vocabulary and all of transformers, and stall every stream
    listener.listen(_BACKLOG)
    if shared_folder is None:
        print(banner(source, settings.server, listener.getsockname()[1], absence), flush=True)
    # Having drained, uvicorn raises the signal again. That was a clean stop, and is to exit with 0.
    signal.signal(signal.SIGTERM, lambda *_: None)
    await server.serve([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: App) -> None:
        super().__init__(config)
        self._app = app

    def orphaned(self, sentinel: int) -> None:
        asyncio.get_running_loop().remove_reader(sentinel)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.stop_listening()
        await super().shutdown(sockets)
        if overdue := self.server_state.tasks:  # These requests were cancelled, but still have an error to send.
            await asyncio.wait(overdue, timeout=1)
        await self._app.close()
