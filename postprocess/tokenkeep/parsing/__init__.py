"""Parsers: they read the ledger's bytes and say what each stretch is."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from ..formats import REASONING_FORMATS, TOOL_FORMATS, Block, Calls, Harmony
from ..ledger import Ledger
from ..marks import Parser
from ..options import Options
from ..vocabulary import Vocabulary
from .harmony import HarmonyParser, open_message
from .start import find_start
from .turn import TurnParser

Format = TypeVar("Format")


def parser_factory(vocabulary: Vocabulary, options: Options, prompt_ids: Sequence[int]) -> Callable[[Ledger], Parser]:
    """Reads the prompt, once for however many choices continue it."""
    if options.tools and not options.tool_call_parser:
        raise ValueError("tools are offered, but there is no tool_call_parser to read calls with")
    if options.parser_path == "sglang":
        try:
            from .sglang import sglang_factory  # SGLang takes many seconds to import
        except ImportError as error:
            raise ValueError(f"the sglang parser path needs SGLang, from the `sglang` extra: {error}") from error
        return sglang_factory(vocabulary, options, prompt_ids)
    reasoning = _look_up("reasoning", REASONING_FORMATS, options.reasoning_parser)
    calls = _look_up("tool-call", TOOL_FORMATS, options.tool_call_parser)
    if not isinstance(reasoning, Harmony) and not isinstance(calls, Harmony):
        start = find_start(vocabulary, options, prompt_ids, reasoning, calls)
        return partial(TurnParser, options, start, reasoning, calls)
    if isinstance(reasoning, Block) or isinstance(calls, Calls):
        raise ValueError(f"the {options.reasoning_parser} and {options.tool_call_parser} parsers cannot be combined")
    return partial(HarmonyParser, options, open_message(vocabulary, prompt_ids))


def _look_up(what: str, formats: Mapping[str, Format], name: str | None) -> Format | None:
    if name is not None and name not in formats:
        raise ValueError(f"unknown {what} parser {name!r}: choose from {', '.join(formats)}, or use the sglang path")
    return None if name is None else formats[name]
