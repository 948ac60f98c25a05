"""What the frontend knows of a model, from its tokenizer and config files alone.

`transformers` is imported only when a model is loaded. It takes seconds, and a replay does without.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenkeep import Keeper, Options, Vocabulary
from tokenkeep.formats import Format

from ..errors import CommandError, bad_request
from ..files import read_text
from ..settings import ModelSettings
from .detection import detect_reasoning, detect_tool_calls
from .encoding import Encoder
from .template import Template

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# In SGLang's order of preference.
_LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


class Model:
    def __init__(self, source: str, settings: ModelSettings) -> None:
        self.source = source
        self.settings = settings
        self.name = settings.served_model_name or source
        self.tokenizer = load_tokenizer(source, trust_remote_code=settings.trust_remote_code)
        config, generation = _read_config(source, "config.json"), _read_config(source, "generation_config.json")
        config |= config.get("text_config") or {}
        self.vocab_size: int = config.get("vocab_size") or len(self.tokenizer)
        self.context_length = settings.max_model_len or _context_length(config, self.tokenizer)
        self.sampling_defaults = {key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None}
        template = read_text(Path(settings.chat_template)) if settings.chat_template else None
        try:
            self.vocabulary = Vocabulary.from_tokenizer(self.tokenizer, eos=[*_eos(config), *_eos(generation)])
            self.encoder = Encoder(self.tokenizer, self.vocabulary)
            self.template = Template(self.tokenizer, template)
            self.options = self._parsing_options()
            self.format = Format.of(self.options)
            Keeper(self.vocabulary, self.options)  # so that a wrong parser's name fails now, not on every request
        except ValueError as error:
            raise CommandError(str(error)) from None

    def check_ids(self, param: str, ids: Iterable[Any]) -> None:
        """A single ID beyond the vocabulary kills SGLang."""
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise bad_request(param, f"{token!r:.40} is not a token ID of this model, which has {self.vocab_size}")

    def _parsing_options(self) -> Options:
        settings = self.settings
        calls = settings.tool_call_parser or detect_tool_calls(self.template, self.encoder, settings.markers)
        reasoning = settings.reasoning_parser or detect_reasoning(self.template, self.vocabulary, calls)
        return Options(
            reasoning_parser=None if reasoning == "none" else reasoning,
            tool_call_parser=None if calls == "none" else calls,
            parser_path=settings.parser_path,
            markers=settings.markers,
        )


def load_tokenizer(source: str, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and a model's own code raise all kinds
        if "trust_remote_code" in str(error):
            raise CommandError(
                f"the tokenizer of {source} is Python code: pass --trust-remote-code to run it"
            ) from None
        raise CommandError(
            f"cannot load a tokenizer from {source!r}; --model takes a folder or a name: {error}"
        ) from None


def _read_config(source: str, name: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    try:
        path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        return dict(json.loads(Path(path).read_bytes())) if path else {}
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {name} of {source}: {error}") from None


def _eos(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())


def _context_length(config: dict[str, Any], tokenizer: Any) -> int | None:
    scaling = config.get("rope_scaling") or {}
    factor = 1 if "original_max_position_embeddings" in scaling else scaling.get("factor", 1)
    for key in _LENGTH_KEYS:
        if config.get(key):
            return int(config[key] * factor)
    return int(tokenizer.model_max_length) if tokenizer.model_max_length < 2**31 else None  # unset, it is 1e30
