"""Parsers: they read the ledger's bytes and say what each stretch is."""

from collections.abc import Callable, Sequence
from functools import partial

from ..formats import Format
from ..ledger import Ledger
from ..marks import Parser
from ..options import Options
from ..vocabulary import Vocabulary
from .series import SeriesParser, is_addressed, open_message
from .start import find_start, turn_ends_in_call
from .turn import TurnParser


def parser_factory(vocabulary: Vocabulary, options: Options, prompt_ids: Sequence[int]) -> Callable[[Ledger], Parser]:
    """Reads the prompt, once for however many choices continue it."""
    if options.tools and not options.tool_call_parser:
        raise ValueError("tools are offered, but there is no tool_call_parser to read calls with")
    format = Format.of(options)
    if options.parser_path == "sglang":
        try:
            from .sglang import sglang_factory  # SGLang takes many seconds to import
        except ImportError as error:
            raise ValueError(f"the sglang parser path needs SGLang, from the `sglang` extra: {error}") from error
        return sglang_factory(vocabulary, options, format, prompt_ids)
    if series := format.series:
        return partial(SeriesParser, options, series, open_message(vocabulary, series, prompt_ids))
    return partial(TurnParser, options, find_start(vocabulary, options, format, prompt_ids), format)


def ends_in_call(vocabulary: Vocabulary, options: Options, prompt_ids: Sequence[int]) -> bool:
    """Whether the prompt ends inside a call. A parser starts where the prompt ends, so it cannot read such a call."""
    format = Format.of(options)
    if series := format.series:
        return bool(options.tools) and is_addressed(series, open_message(vocabulary, series, prompt_ids))
    return turn_ends_in_call(vocabulary, options, format, prompt_ids)
