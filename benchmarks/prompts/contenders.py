"""Starts the frontends for one model, each over a scripted engine."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from .. import processes
from ..bench import Bench
from ..environments import DYNAMO_HOME, NO_PEERS, SMG_HOME, python_in
from ..processes import Server
from .models import Model
from .rows import CPU, EPISODE, OURS, PLAIN, TIKTOKEN

SMG = "SMG"
DYNAMOS = {"Dynamo, fastokens": "fastokens", "Dynamo, basetenkenizer": "basetenkenizer", "Dynamo": "default"}
PEERS = (*DYNAMOS, SMG)

_Launch = AbstractContextManager[tuple[Server, Server]]


@dataclass(frozen=True)
class Contender:
    server: Server
    engine: Server


@contextmanager
def started(bench: Bench, model: Model, *, episodes: bool, peers: bool) -> Iterator[dict[str, Contender]]:
    flags = ["--trust-remote-code"] if model.name == TIKTOKEN else []
    launches: dict[str, _Launch] = {OURS: _ours(model, flags)}
    if episodes:
        launches[EPISODE] = _ours(model, processes.keeping(model.folder.with_suffix(".db")))
    if peers:
        launches |= _peers(bench, model)
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            starts = {name: pool.submit(stack.enter_context, launch) for name, launch in launches.items()}
        yield {name: Contender(*start.result()) for name, start in starts.items()}


def is_ours(name: str) -> bool:
    return name in (OURS, EPISODE, PLAIN)


@contextmanager
def _ours(model: Model, flags: list[str]) -> Iterator[tuple[Server, Server]]:
    launch = processes.engine()
    if model.image_pad:
        launch = processes.engine(str(model.image_pad), module="benchmarks.prompts.vision_engine")
    with launch as engine, processes.tokenkeep(model.folder, engine, *flags) as server:
        yield server, engine


def _peers(bench: Bench, model: Model) -> dict[str, _Launch]:
    launches: dict[str, _Launch] = {}
    if "dynamo" not in bench.options.without:
        if python := python_in(DYNAMO_HOME):
            for name in list(DYNAMOS)[: 1 if bench.quick else None]:
                flags = "--tokenizer", DYNAMOS[name], "--enable-anthropic-api"
                launches[name] = processes.dynamo(python, model.folder, *flags, parsers=model.family.dynamo)
        else:
            bench.results.note(CPU, f"Dynamo: {NO_PEERS}")
    if "smg" not in bench.options.without:
        if python := python_in(SMG_HOME):
            launches[SMG] = processes.smg(python, model.folder, model.family.smg)
        else:
            bench.results.note(CPU, f"{SMG}: {NO_PEERS}")
    return launches
