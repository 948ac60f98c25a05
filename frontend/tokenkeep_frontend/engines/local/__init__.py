"""A model in this process, on `transformers` and the CPU. It samples and scores as SGLang does."""

from .engine import LocalEngine

__all__ = ["LocalEngine"]
