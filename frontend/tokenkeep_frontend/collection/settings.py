"""The settings that decide what a row holds, apart from the input. A resumed run must have the same settings."""

import hashlib
from pathlib import Path
from typing import Any

from msgspec.json import encode

from ..api.chat import CHAT
from ..errors import ApiError, or_fail
from ..generation.planning import make_plan
from ..model.defaults import EngineDefaults
from ..model.model import Model
from ..prompt.samples import SAMPLE_QUESTION
from .dialogue import fitting
from .files import ENGINE_FLAGS, ESCAPING, REPAIRS
from .task import Task


def settings_of(task: Task, model: Model) -> dict[str, Any]:
    with or_fail("no sample could be generated with these options", ApiError):
        trial = make_plan(model, fitting(CHAT.read({**task.request, "messages": [SAMPLE_QUESTION.as_chat()]}).ask))
    source, options = Path(model.source), model.options
    # These flags are omitted at their defaults, so that datasets from before the flags existed still resume.
    flags = {
        "--turns": task.turns if task.turns != "last" else None,
        "--n": task.n if task.n != 1 else None,
        "--keep": sorted(task.keep),
        "--prompt-field": task.layout.field,
        "--prompt-template": task.layout.template and task.layout.template.text,
    }
    return {
        "model": str(source.resolve()) if source.is_dir() else model.source,
        "engine's model": model.name if model.name != model.source else None,
        "model's vocabulary": _digest(encode(sorted(model.vocabulary.pieces.items()))),
        "chat template": _digest(model.template.source.encode()),
        **{name: getattr(options, name) for name in ("reasoning_parser", "tool_call_parser", "parser_path", "markers")},
        REPAIRS: options.repairs,
        ENGINE_FLAGS: _engine_flags(model),
        ESCAPING: {True: "all", None: "default", False: "none"}[model.settings.escape_special_tokens],
        **{f"sampling: {name}": value for name, value in (task.request | trial.sampling.distribution()).items()},
        **{name: value for name, value in flags.items() if value},
    }


def _engine_flags(model: Model) -> dict[str, Any] | None:
    """The engine's flags that affect rows. Its template and sampling defaults are covered by other settings."""
    if model.engine_defaults == EngineDefaults():
        return None
    return {"revision": model.engine_defaults.revision, "template variables": model.template.defaults}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
