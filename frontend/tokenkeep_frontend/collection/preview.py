"""`collect --dry-run`: the first prompts as the model will see them. Nothing is generated or written."""

import asyncio
import sys
from pathlib import Path

from msgspec.structs import replace

from ..engines.service import Service
from ..errors import ApiError, CommandError
from ..model.model import Model
from ..settings import DEFAULT_MODEL, EngineSettings, ModelSettings
from ..terminal import printable
from .reader import InputReader, open_readers
from .settings import settings_of
from .task import Task

SAMPLES = 3


def preview(task: Task, out: Path | None, model_settings: ModelSettings, engine: EngineSettings) -> int:
    """Returns the exit status."""
    task = replace(task, limit=task.limit or SAMPLES * task.shard.of)
    with open_readers(task, out, _say) as readers:
        if engine.backend:
            model = asyncio.run(_engines_model(model_settings, engine))
        else:
            model = Model(model_settings.model or DEFAULT_MODEL, model_settings)
        settings_of(task, model)  # refuses the flags that a run would
        shown = [_show(reader, model, sample) for reader in readers for sample in task.chosen(len(reader.source))]
    return 0 if all(shown) else 1


def _show(reader: InputReader, model: Model, sample: int) -> bool:
    where = reader.source.where(sample)
    try:
        ids = reader.dialogue(model, sample).plan.prompts[0].ids
    except ApiError as error:
        _say(f"{where}: {error.message}")
        return False
    print(printable(f"--- {where}: {len(ids):,} tokens"))
    print(printable(model.vocabulary.join(ids).decode(errors="replace"), keep="\n"), flush=True)
    return True


async def _engines_model(model: ModelSettings, engine: EngineSettings) -> Model:
    service = Service.open(model, engine)
    try:
        if absence := await service.start():
            raise CommandError(f"{absence.message}. A dry run needs no engine: give --model in place of --backend.")
        return await service.ready()
    finally:
        await service.close()


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
