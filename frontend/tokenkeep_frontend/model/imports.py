"""When and how `transformers` is imported."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ..settings import EngineSettings, ModelSettings


def prepare_imports(model: ModelSettings, engine: EngineSettings | None) -> None:
    """Keeps `transformers` small and quiet. Call this before it is imported.

    `engine` is None for a command that generates nothing.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    runs_locally = engine is not None and not engine.backend
    if not (runs_locally or model.trust_remote_code or model.parser_path == "sglang"):
        # Where PyTorch is installed, transformers imports it even for a tokenizer: 2 s and 480 MB in each worker.
        _hide_torch()


@contextmanager
def torch_unlisted() -> Iterator[None]:
    """Takes out the None that hides PyTorch, which `datasets` would mistake for the loaded module."""
    is_hidden = "torch" in sys.modules and sys.modules["torch"] is None
    if is_hidden:
        del sys.modules["torch"]
    try:
        yield
    finally:
        if is_hidden:
            _hide_torch()


def _hide_torch() -> None:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def import_transformers() -> None:
    """The import takes seconds, which are better spent at start-up than when a late engine comes up."""
    import_module("transformers.models.auto.tokenization_auto")
