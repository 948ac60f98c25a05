"""A run of `collect`: workers that take samples from one dataset after another."""

import asyncio
import fcntl
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..engines.service import Service
from ..errors import ApiError, CommandError
from ..settings import EngineSettings, ModelSettings
from ..terminal import printable
from ..turns.plan import Plan
from .dataset import Dataset
from .figures import pace, progress, rate_and_time_left
from .files import ENGINE_FLAGS, REFUSED, ROWS, Refusal, Row, read_state
from .guard import check_reasoning
from .inputs import InputFile
from .sampler import Sampler, row_of
from .samples import chat_fields, own_id, read_sample

INTERRUPTED = 130
_LOG_EVERY = 30  # seconds between lines of progress where there is no terminal, and between syncs to disk


class Task(Struct, frozen=True, kw_only=True):
    inputs: list[Path]
    out: Path
    request: dict[str, Any]
    """The fields of a chat request that all samples share."""
    concurrency: int
    cap: int | None
    allow_empty_reasoning: bool


async def collect(task: Task, model: ModelSettings, engine: EngineSettings) -> int:
    """Returns the exit status."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    run = _Run(task, console)
    if main := asyncio.current_task():
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    try:
        with ExitStack() as stack:
            await run.run(stack, model, engine)
    except asyncio.CancelledError:
        console.print("Stopped. The same command resumes.")
        return INTERRUPTED
    except OSError as error:
        raise CommandError(f"cannot write to {task.out}: {error.strerror}. The same command resumes.") from None
    refused = [dataset for dataset in run.datasets if dataset.refused]
    for dataset in refused:
        run.say(f"Refused samples ({dataset.refused:,}) are listed in {dataset.folder / REFUSED}")
    return 1 if refused else 0


class _Run:
    def __init__(self, task: Task, console: Console) -> None:
        self.datasets: list[Dataset] = []
        self._task = task
        self._console = console
        self._shown_sample = False
        self._last_row_at: dict[str, float] = {}

    def say(self, line: str) -> None:
        self._console.print(printable(line))

    async def run(self, stack: ExitStack, model: ModelSettings, engine: EngineSettings) -> None:
        task = self._task
        sources = [stack.enter_context(closing(InputFile(path))) for path in task.inputs]
        _lock(task.out, stack)
        if any(_began_without_engine_flags(task.out / source.path.stem) for source in sources):
            model = replace(model, follow_engine=False)
        service = Service.open(model, engine)
        try:
            if absence := await service.start():
                self.say(f"Waiting for the engine: {absence.message}")
                while await service.start():  # noqa: ASYNC110
                    await asyncio.sleep(1)
            sampler = Sampler(service, await service.ready(), task.request, self.say)
            options = sampler.model.options
            self.say(f"Model {sampler.model.name}, engine {service.engine}")
            self.say(f"Reasoning {options.reasoning_parser or 'none'}, tool calls {options.tool_call_parser or 'none'}")
            for warning in service.warnings:
                self.say(f"Warning: {warning}")
            # All are checked before any is written to.
            self.datasets = [Dataset(source, task.out, sampler.settings, task.cap) for source in sources]
            for dataset in self.datasets:
                stack.enter_context(closing(dataset)).resume()
            await self._work(sampler)
        finally:
            await service.close()

    async def _work(self, sampler: Sampler) -> None:
        seed = self._task.request["seed"]
        queue = ((dataset, sample) for dataset in self.datasets for sample in dataset.pending(seed))
        with self._showing_progress():
            try:
                async with asyncio.TaskGroup() as tasks:
                    keeping_up = tasks.create_task(self._keep_up())
                    await asyncio.wait(
                        [tasks.create_task(self._worker(sampler, queue)) for _ in range(self._task.concurrency)]
                    )
                    keeping_up.cancel()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _worker(self, sampler: Sampler, queue: Iterator[tuple[Dataset, int]]) -> None:
        for dataset, sample in queue:
            source = dataset.source
            sample_id = source.default_id(sample)
            try:
                fields = read_sample(source.read(sample))
                sample_id = own_id(fields) or sample_id
                plan = sampler.plan(chat_fields(fields), dataset.name, sample)
                self._guard(sampler, plan)
                turn = await sampler.generate(plan)
            except ApiError as error:
                dataset.refuse(Refusal(sample, sample_id, source.line(sample), error.status, error.message))
                self.say(f"{source.path}, line {source.line(sample)}: {error.message}")
                await asyncio.sleep(0)  # a run of bad lines must not keep Ctrl-C waiting
                continue
            row = row_of(turn, sample, sample_id, with_logprobs=plan.ask.fetch.logprobs)
            dataset.add(sample, row)
            self._last_row_at[dataset.name] = time.time()
            if not self._shown_sample:
                self._show(sampler, row)
            self._guard(sampler, plan)

    def _guard(self, sampler: Sampler, plan: Plan) -> None:
        if not self._task.allow_empty_reasoning:
            check_reasoning(self.datasets, sampler.model, plan)

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_LOG_EVERY)
            for dataset in self.datasets:
                dataset.sync()
            if not self._console.is_terminal:
                self._console.print(self._progress())

    @contextmanager
    def _showing_progress(self) -> Iterator[None]:
        live = Live(console=self._console, get_renderable=self._progress, refresh_per_second=2, transient=True)
        try:
            with live if self._console.is_terminal else nullcontext():
                yield
        finally:
            self._console.print(self._progress())

    def _progress(self) -> Text:
        lines = []
        for each in self.datasets:
            counts, state = (each.rows, each.refused, each.tokens), each.state
            rate, left = rate_and_time_left(state, *counts, self._last_row_at.get(each.name, 0))
            lines.append(f"{printable(each.name)}: {progress(state.samples, state.cap, *counts)}, {pace(rate, left)}")
        return Text("\n".join(lines), no_wrap=False, overflow="fold")

    def _show(self, sampler: Sampler, row: Row) -> None:
        self._shown_sample = True
        join = sampler.model.vocabulary.join
        parts = {
            f"prompt, {row.prompt_tokens} tokens": join(row.input_ids[: row.prompt_tokens]).decode(errors="replace"),
            f"output, {row.completion_tokens} tokens": join(row.output_ids).decode(errors="replace"),
            "reasoning": row.reasoning,
            "content": row.content,
            "tool calls": row.tool_calls,
        }
        self.say(f"First sample: {row.sample_id}")
        for title, text in parts.items():
            shown = text if len(text) <= 1200 else f"{text[:600]} [...] {text[-600:]}"
            self._console.print(f"--- {title}", style="bold")
            self._console.print(printable(shown or "(empty)", keep="\n"))


def _began_without_engine_flags(folder: Path) -> bool:
    """Such a dataset goes on as it began, whatever the engine has now."""
    state = read_state(folder)
    return state is not None and (folder / ROWS).exists() and not state.settings.get(ENGINE_FLAGS)


def _lock(out: Path, stack: ExitStack) -> None:
    """The kernel lets go of this lock however the process ends."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(stack.enter_context((out / ".lock").open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CommandError(f"another `tokenkeep collect` is writing to {out}") from None
