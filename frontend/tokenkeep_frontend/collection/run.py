"""A run of `collect`: workers that take samples from one dataset after another."""

import asyncio
import fcntl
import gc
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ..engines.service import Service
from ..errors import ApiError, CommandError, or_fail
from ..model.model import Model
from ..settings import EngineSettings, ModelSettings
from .dataset import Dataset
from .display import Display
from .files import ENGINE_FLAGS, REFUSED, REPAIRS, ROWS, read_state
from .guard import Guard, Refusals
from .reader import InputReader, open_readers
from .rows import row_of
from .sampler import Sampler
from .settings import settings_of
from .task import Shard, Task

INTERRUPTED = 130
_LOG_EVERY = 30  # seconds between lines of progress where there is no terminal, and between syncs to disk


class _Lane(NamedTuple):
    """One input, on its way to its dataset."""

    reader: InputReader
    dataset: Dataset
    refusals: Refusals


def collect(task: Task, out: Path, model: ModelSettings, engine: EngineSettings) -> int:
    """Returns the exit status."""
    display = Display()
    # Inputs are read before the event loop takes over the signals, or Ctrl-C would have to wait for that.
    with open_readers(task, out, display.say) as readers:
        try:
            with or_fail(f"cannot write to {out}", advice="The same command resumes."), ExitStack() as stack:
                _lock(out, task.shard, stack)
                return asyncio.run(_Run(task, out, readers, display, stack).run(model, engine))
        except asyncio.CancelledError:
            display.say("Stopped. The same command resumes.")
            return INTERRUPTED


class _Run:
    def __init__(self, task: Task, out: Path, readers: list[InputReader], display: Display, stack: ExitStack) -> None:
        self._task = task
        self._readers = readers
        self._folders = [task.shard.folder(out, reader.name) for reader in readers]
        self._display = display
        self._say = display.say
        self._stack = stack
        self._lanes: list[_Lane] = []
        self._early_ends: Counter[str] = Counter()

    async def run(self, model: ModelSettings, engine: EngineSettings) -> int:
        if main := asyncio.current_task():
            for number in signal.SIGINT, signal.SIGTERM:
                asyncio.get_running_loop().add_signal_handler(number, main.cancel)
        if any(_began_without(ENGINE_FLAGS, folder) for folder in self._folders):
            model = replace(model, follow_engine=False)
        if model.repairs and any(_began_without(REPAIRS, folder) for folder in self._folders):
            self._say("A dataset here began without repairs, so this run makes none.")
            model = replace(model, repairs=False)
        service = Service.open(model, engine)
        try:
            sampler = await self._meet_engine(service)
            self._resume(sampler.model)
            gc.freeze()  # long rows set off many full collections, and each would walk all of transformers
            await self._work(sampler)
        finally:
            await service.close()
        return self._sum_up()

    async def _meet_engine(self, service: Service) -> Sampler:
        if absence := await service.start():
            self._say(f"Waiting for the engine: {absence.message}")
            while await service.start():  # noqa: ASYNC110
                await asyncio.sleep(1)
        sampler = Sampler(service, await service.ready(), self._say)
        if adapter := self._task.request.get("lora_path"):
            await sampler.check_adapter(adapter)
        options = sampler.model.options
        self._say(f"Model {sampler.model.name}, engine {service.engine}")
        self._say(f"Reasoning {options.reasoning_parser or 'none'}, tool calls {options.tool_call_parser or 'none'}")
        for warning in service.warnings:
            self._say(f"Warning: {warning}")
        return sampler

    def _resume(self, model: Model) -> None:
        task, settings = self._task, settings_of(self._task, model)
        # Check every dataset before writing to any of them.
        pairs = zip(self._readers, self._folders, strict=True)
        datasets = [Dataset(reader.source, folder, task, settings) for reader, folder in pairs]
        for reader, dataset in zip(self._readers, datasets, strict=True):
            self._stack.enter_context(closing(dataset)).resume(model, self._say)
            self._lanes.append(_Lane(reader, dataset, Refusals(dataset, self._say, may_stop=not task.retry_refused)))

    async def _work(self, sampler: Sampler) -> None:
        guard = Guard(self._task, sampler.model)
        queue = ((lane, place, *row) for lane in self._lanes for place, row in enumerate(lane.dataset.pending()))
        with self._display.showing_progress([lane.dataset for lane in self._lanes]):
            try:
                async with asyncio.TaskGroup() as tasks:
                    keeping_up = tasks.create_task(self._keep_up())
                    await asyncio.wait(
                        [tasks.create_task(self._worker(sampler, guard, queue)) for _ in range(self._task.concurrency)]
                    )
                    keeping_up.cancel()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            for lane in self._lanes:
                lane.refusals.release()
                lane.dataset.finish()

    async def _worker(self, sampler: Sampler, guard: Guard, queue: Iterator[tuple[_Lane, int, int, int]]) -> None:
        for lane, position, sample, choice in queue:
            try:
                await self._make_row(sampler, guard, lane, sample, choice)
            except ApiError as error:
                lane.refusals.add(position, sample, choice, error)
                await asyncio.sleep(0)  # a run of bad lines must not keep Ctrl-C waiting

    async def _make_row(self, sampler: Sampler, guard: Guard, lane: _Lane, sample: int, choice: int) -> None:
        """Nothing is written before the last turn, so a conversation that is cut short by a kill is made again."""
        dataset = lane.dataset
        dialogue = lane.reader.dialogue(sampler.model, sample, choice)
        verdict = guard.begin(dataset, dialogue.plan)
        try:
            while not dialogue.end_reason:
                dialogue.add(await sampler.generate(dialogue.plan))
        except ApiError:
            guard.skip(verdict)
            raise
        row = row_of(dialogue, dataset.source, sample, choice)
        dataset.add(sample, choice, row)
        lane.refusals.release()
        if dialogue.end_reason not in ("complete", "length"):
            self._early_ends[dialogue.end_reason] += 1
        self._display.note_row(dataset, row, sampler.model.vocabulary)
        guard.end(verdict, dialogue.plan, row["reasoning"], row["finish_reason"])

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_LOG_EVERY)
            for lane in self._lanes:
                lane.dataset.sync()
            self._display.log_progress()

    def _sum_up(self) -> int:
        for _, dataset, _ in self._lanes:
            if dataset.truncated:
                self._say(f"Warning: {dataset.truncated:,} of {dataset.rows:,} rows of {dataset.name} were cut off")
            if dataset.refused:
                self._say(f"Refused samples ({dataset.refused:,}) are listed in {dataset.folder / REFUSED}")
        if self._early_ends:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in self._early_ends.most_common())
            self._say(f"Conversations of this run that ended early, by their end_reason: {reasons}")
        return 1 if any(lane.dataset.refused for lane in self._lanes) else 0


def _began_without(setting: str, folder: Path) -> bool:
    """Whether the dataset began with this setting off. It must then go on so, whatever the engine and the flags say."""
    state = read_state(folder)
    return state is not None and (folder / ROWS).exists() and not state.settings.get(setting)


def _lock(out: Path, shard: Shard, stack: ExitStack) -> None:
    """Different shards may share a folder. The kernel lets go of these locks however the process ends."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        for name, kind in {".lock": fcntl.LOCK_SH, f".lock{shard.suffix}": fcntl.LOCK_EX}.items():
            fcntl.flock(stack.enter_context((out / name).open("a+b")), kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CommandError(f"another `tokenkeep collect` is writing to {out}") from None
