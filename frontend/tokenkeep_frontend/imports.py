"""Keeps `transformers` small and quiet. Call this before it is imported."""

import os
import sys

from .settings import EngineSettings, ModelSettings


def prepare_imports(model: ModelSettings, engine: EngineSettings | None) -> None:
    """With no `engine`, nothing will be generated."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    runs_locally = engine is not None and not engine.backend
    if not (runs_locally or model.trust_remote_code or model.parser_path == "sglang"):
        # Where PyTorch is installed, transformers imports it even for a tokenizer: 3 s and 260 MB in each worker.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
