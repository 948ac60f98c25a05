"""When and how `transformers` is imported."""

import os
import sys
from importlib import import_module

from ..settings import EngineSettings, ModelSettings


def prepare_imports(model: ModelSettings, engine: EngineSettings | None) -> None:
    """Keeps it small and quiet, if called before it is imported. With no `engine`, nothing will be generated."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    runs_locally = engine is not None and not engine.backend
    if not (runs_locally or model.trust_remote_code or model.parser_path == "sglang"):
        # Where PyTorch is installed, transformers imports it even for a tokenizer: 2 s and 480 MB in each worker.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def import_transformers() -> None:
    """It takes seconds, which are better spent at start than when an engine that was late comes up."""
    import_module("transformers.models.auto.tokenization_auto")
