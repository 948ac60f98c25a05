"""Which renderer a model gets."""

from importlib.util import find_spec
from typing import Any

from ...encoding.encoder import Encoder
from .base import Missing, Renderer
from .jinja import Jinja
from .tokenizer_class import TokenizerClass, makes_own_prompts

_NO_TEMPLATE, _PASS_TEMPLATE = "this model has no chat template", "start with --chat-template FILE"


def choose_renderer(tokenizer: Any, encoder: Encoder, replacement: str | None, config: dict[str, Any]) -> Renderer:
    """`replacement` is a Jinja template, and comes before anything of the model's own."""
    in_python = makes_own_prompts(tokenizer)
    if replacement is not None:
        if not replacement.strip():
            raise ValueError("the chat template is empty")
        tokenizer.chat_template = replacement
        return Jinja(tokenizer, bypass_class=in_python)
    if in_python:
        return TokenizerClass(tokenizer, encoder)
    if tokenizer.chat_template:
        return Jinja(tokenizer, bypass_class=False)
    return _by_architecture(tokenizer, encoder, config)


def _by_architecture(tokenizer: Any, encoder: Encoder, config: dict[str, Any]) -> Renderer:
    """Choose a renderer by SGLang's rules. V4.1 may give V4's architecture, with a `model_type` of its own."""
    architecture = (config.get("architectures") or [""])[0]
    if "DeepseekV41" in architecture or config.get("model_type") == "deepseek_v41":
        return _deepseek("V4.1", tokenizer, encoder)
    if "DeepseekV4" in architecture:
        return _deepseek("V4", tokenizer, encoder)
    if "DeepseekV3" in architecture:
        problem = f"{_NO_TEMPLATE}, and deepseek-recipe serves DeepSeek V4 and V4.1 but not V3.2"
        return Missing(f"{problem}: {_PASS_TEMPLATE}")
    if "KimiK3" in architecture:
        return Missing(
            f"Kimi K3's prompts are made by its own tokenizer class, and {type(tokenizer).__name__} makes none: "
            f"pass --trust-remote-code and a --model that has the maker's Python files, or {_PASS_TEMPLATE}"
        )
    return Missing(f"{_NO_TEMPLATE}: {_PASS_TEMPLATE}")


def _deepseek(version: str, tokenizer: Any, encoder: Encoder) -> Renderer:
    if find_spec("deepseek_recipe") is None:
        return Missing(
            f"{_NO_TEMPLATE}, and DeepSeek {version}'s prompts are made by deepseek-recipe: "
            f"install the deepseek extra (pip install 'deepseek-recipe>=0.2,<0.3'), or {_PASS_TEMPLATE}"
        )
    from .deepseek import DeepSeek

    renderer = DeepSeek(version, tokenizer, encoder)
    if marker := renderer.lacking_marker():
        problem = f"the config is DeepSeek {version}'s, but the tokenizer has no token {marker}"
        return Missing(f"{problem}: check --model, or {_PASS_TEMPLATE}")
    return renderer
