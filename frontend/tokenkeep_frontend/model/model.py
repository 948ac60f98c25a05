"""What the frontend knows of a model, from its tokenizer and config files alone."""

from pathlib import Path
from typing import Any

from tokenkeep import Keeper, Options, Vocabulary
from tokenkeep.declarations import markers_of
from tokenkeep.formats import Format

from ..core.cache import Cache
from ..encoding.encoder import Encoder
from ..encoding.tokenizer import load_tokenizer, read_config
from ..errors import or_fail
from ..files import read_text
from ..prompt.build import PromptBuilder
from ..prompt.escaping import Escaper
from ..prompt.images import Vision
from ..prompt.renderers.base import Missing
from ..prompt.renderers.choosing import choose_renderer
from ..prompt.template import Template
from ..settings import ModelSettings
from .defaults import EngineDefaults
from .detection.boundaries import find_boundaries
from .detection.choosing import choose_parsers
from .memory import loading

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# In SGLang's order of preference.
_LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings")


class Model:
    @loading()
    def __init__(
        self, source: str, settings: ModelSettings, engine: EngineDefaults | None = None, is_the_engines: bool = True
    ) -> None:
        """`is_the_engines` says that the engine loaded this very source, so that its revision applies."""
        self.source = source
        self.settings = settings
        self.engine_defaults = engine = engine or EngineDefaults()
        self.warnings: list[str] = []
        self.name = settings.served_model_name or source
        revision = engine.revision if is_the_engines else None
        if engine.revision and not is_the_engines:
            self.warnings.append(f"the engine's --revision {engine.revision} does not apply to --model {source}.")
        self.tokenizer = load_tokenizer(source, revision, trust_remote_code=settings.trust_remote_code)
        outer_config = read_config(source, "config.json", revision)
        config = outer_config | (outer_config.get("text_config") or {})
        generation = read_config(source, "generation_config.json", revision)
        self.vocab_size: int = config.get("vocab_size") or len(self.tokenizer)
        self.experts_shape = _experts_shape(config)
        self.context_length = settings.max_model_len or _context_length(config, self.tokenizer)
        self.reserved_tokens = 0
        self.longest_prompt: int | None = None
        defaults = generation if engine.uses_generation_config else {}
        self.sampling_defaults = {key: defaults[key] for key in _SAMPLING_DEFAULTS if defaults.get(key) is not None}
        self.cache = Cache(settings.cache_bytes)
        """The cache of prompts, and of everything else that depends on the model."""
        template = self._other_template()
        with or_fail(kind=ValueError):
            self.vocabulary = Vocabulary.from_tokenizer(self.tokenizer, eos=[*_eos(config), *_eos(generation)])
            self.lacks_tokens = max(self.vocabulary.pieces) >= self.vocab_size
            """Whether the tokenizer can give IDs for which the model has no embedding."""
            self.encoder = Encoder(self.tokenizer, self.vocabulary, fast=settings.fast_encoder)
            renderer = choose_renderer(self.tokenizer, self.encoder, template, outer_config)
            if isinstance(renderer, Missing):
                self.warnings.append(f"{renderer.problem}. Until then, chat is a 400.")
            self.template = Template(renderer, self.encoder, engine.template_variables, self.cache)
            if unfollowed := engine.template_variables.keys() - self.template.defaults.keys():
                self.warnings.append(
                    f"{min(unfollowed)} in the engine's --default-chat-template-kwargs is not followed."
                )
            self.vision = Vision(self.template, config)
            self.parsers = choose_parsers(self.template, self.encoder, settings)
            self.options = self._parsing_options()
            self.format = Format.of(self.options)
            self.template.format = self.format
            if settings.escape_special_tokens is not False:
                of_turns = self.encoder.markers_of(self._boundaries(config))
                self.template.escaper = Escaper(
                    self.encoder.markers, of_turns, strict=bool(settings.escape_special_tokens)
                )
            self.prompts = PromptBuilder(self.template, self.vision, self.vocab_size, self.cache)
            Keeper(self.vocabulary, self.options)  # so that a wrong parser's name fails now, not on every request

    @property
    def capacity(self) -> int | None:
        """How many tokens a prompt and its output may have together."""
        return self.context_length - self.reserved_tokens if self.context_length else None

    def _other_template(self) -> str | None:
        """The template that replaces the tokenizer's own: from our flag, or else from the engine's."""
        if self.settings.chat_template:
            return read_text(Path(self.settings.chat_template))
        theirs = self.engine_defaults.read_template()
        if theirs is None and self.engine_defaults.chat_template:
            self.warnings.append(
                f"the engine's --chat-template {self.engine_defaults.chat_template} is not a Jinja file here, "
                "so the model's own is used: pass --chat-template FILE."
            )
        return theirs

    def _boundaries(self, config: dict[str, Any]) -> set[int]:
        """The added tokens that open or end a turn."""
        vocabulary = self.vocabulary
        formats = self.format, Format.named(self.parsers.own_reasoning.name, None)
        markers = [marker for each in formats for marker in markers_of(each.block, each.calls)]
        found = find_boundaries(self.template, self.encoder, {vocabulary.marker_id(each.strip()) for each in markers})
        starts = self.tokenizer.bos_token_id, config.get("bos_token_id")
        ends = *vocabulary.eos, *map(vocabulary.marker_id, self.format.turn_ends)
        return found.union(token for token in vocabulary.added if token in starts or token in ends)

    def _parsing_options(self) -> Options:
        return Options(
            reasoning_parser=self.parsers.reasoning.name,
            tool_call_parser=self.parsers.calls.name,
            parser_path=self.settings.parser_path,
            markers=self.settings.markers,
            repairs=self.settings.repairs,
            skip_special_tokens=not self._needs_special_tokens(),
        )

    def _needs_special_tokens(self) -> bool:
        """Whether special tokens must stay visible, because they mark reasoning that is left in the content."""
        reasoning, own = self.parsers.reasoning, self.parsers.own_reasoning
        if reasoning.name or reasoning.unknown:
            return reasoning.unknown
        markers = b" ".join(Format.named(own.name, None).markers).decode()
        return own.unknown or not self.vocabulary.special.isdisjoint(self.encoder.encode(markers))


def _eos(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())


def _experts_shape(config: dict[str, Any]) -> tuple[int, int] | None:
    """The number of layers, dense ones included, and of experts per token. Configs name both in several ways."""
    layers = config.get("num_hidden_layers") or config.get("num_layers")
    names = "num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"
    counts = [config[name] for name in names if isinstance(config.get(name), int)]
    return (layers, counts[0]) if layers and counts and counts[0] else None


def _context_length(config: dict[str, Any], tokenizer: Any) -> int | None:
    scaling = config.get("rope_scaling") or {}
    factor = 1 if "original_max_position_embeddings" in scaling else scaling.get("factor", 1)
    for key in _LENGTH_KEYS:
        if config.get(key):
            return int(config[key] * factor)
    return int(tokenizer.model_max_length) if tokenizer.model_max_length < 2**31 else None  # unset, it is 1e30
