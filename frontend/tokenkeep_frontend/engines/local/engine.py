"""The local engine's interface: it takes jobs, aborts and new weights."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers.utils.logging import disable_progress_bar

from tokenkeep import Step

from ...errors import TextOnly, bad_request, or_fail
from ...model.model import Model
from ..base import DEFAULT_VERSION, GRAMMAR_FIELDS, Engine, EngineFacts, Job, Load, Sink, Weights
from ..columns.sampling_mask import SamplingMask
from .loading import NotLoaded, load_network
from .sampler import is_greedy
from .scheduler import Scheduler
from .sequence import Sequence

_WIDEST_MASK = 4096  # as in SGLang


class LocalEngine(Engine):
    def __init__(self, model: Model) -> None:
        # One core stays free. PyTorch's threads spin while they wait, and crawl if any other process needs a core.
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
        if not sys.stderr.isatty():  # at a terminal, a first download is worth watching
            disable_progress_bar()
        with or_fail(f"cannot load the weights of {model.source}, and no --backend is given", NotLoaded):
            network = load_network(model)
        disable_progress_bar()
        self._model = model
        self._thread = ThreadPoolExecutor(1, "tokenkeep-model")
        self._scheduler = Scheduler(network, self._thread)
        self._version = DEFAULT_VERSION
        self._deadlines: dict[str, asyncio.Timeout] = {}
        """A timeout for each running job, by its ID. It has no deadline until `abort` makes it expire."""

    def __str__(self) -> str:
        return "transformers, in this process, on the CPU"

    async def generate(self, job: Job, sink: Sink) -> None:
        _check(job)
        scheduler = self._scheduler  # a job keeps the weights that it began with
        sequence = Sequence(job, self._model.vocabulary.eos, self._version)
        try:
            async with asyncio.timeout(None) as self._deadlines[job.id]:
                while not sink.finished:
                    await sink.drain()
                    await scheduler.fill(sequence, sink)
        except TimeoutError:
            if not sink.finished:
                sink.push(Step([], finish="abort"))
        finally:
            self._deadlines.pop(job.id, None)
            await scheduler.remove(sequence)

    async def abort(self, job: Job) -> bool:
        deadline = self._deadlines.pop(job.id, None)
        if deadline is None:
            return False
        deadline.reschedule(0)
        return True

    async def facts(self) -> EngineFacts:
        return EngineFacts(tokenizer=self._model.source)

    async def weight_versions(self) -> set[str]:
        return {self._version}

    async def load_weights(self, weights: Weights) -> list[Load]:
        try:
            network = await asyncio.get_running_loop().run_in_executor(
                self._thread, load_network, self._model, weights.model_path, self._scheduler.network
            )
        except NotLoaded as error:
            return [Load("the local engine", "refused", str(error))]
        self._scheduler, self._version = Scheduler(network, self._thread), weights.weight_version
        return [Load("the local engine", "loaded")]

    async def close(self) -> None:
        self._thread.shutdown(wait=False)


def _check(job: Job) -> None:
    if job.prompt.images:
        problem = "the local engine takes no images: start with --backend and an SGLang server"
        raise TextOnly(job.prompt.images[0].image.where, problem)
    if job.sampling.grammar:
        problem = f"the local engine cannot enforce a grammar ({GRAMMAR_FIELDS})"
        raise bad_request(None, f"{problem}: start with --backend and an SGLang server")
    if job.fetch.experts_start is not None:
        raise bad_request("return_routed_experts", "the local engine does not tell these: start with --backend")
    has_narrow_mask = is_greedy(job.sampling) or 0 < (job.sampling.top_k or -1) <= _WIDEST_MASK
    if job.fetch.column(SamplingMask) and not has_narrow_mask:
        raise bad_request("return_sampling_mask", f"this needs a top_k of at most {_WIDEST_MASK}")
    if job.adapter:
        raise job.adapter.refused("the local engine loads none: start with --backend and an SGLang server")
