"""Chooses a model's parsers: from a flag, from the named formats, or by learning one from the sample turns."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tokenkeep import Keeper, Options
from tokenkeep.declarations import Block, Calls, Series, Tags
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS
from tokenkeep.formats import Format, name_of

from ...encoding.encoder import Encoder
from ...prompt.template import Template
from ...settings import ModelSettings
from .blocks import Blocks, Sign
from .calls import learn_calls, without_block
from .reading import Reader
from .series import learn_series
from .turns import PLAIN_CALLS, TOOLS, Turns, WrittenTurn

_PLAIN_DETECTOR = "qwen3"
"""SGLang's detector for `<think>` that assumes nothing of the family."""


class Parser(NamedTuple):
    name: str | None = None
    unknown: bool = False
    """The template shows something that this parser, or the lack of one, does not read back."""


class Parsers(NamedTuple):
    reasoning: Parser
    calls: Parser
    own_reasoning: Parser
    """The reasoning parser that was detected for the model, whatever the flags say."""
    sample_call: str
    """A sample call as the template writes it, or empty if the template writes no calls."""


def choose_parsers(template: Template, encoder: Encoder, settings: ModelSettings) -> Parsers:
    """Raises `ValueError` for a flag's declaration that cannot be read."""
    turns = Turns(template, encoder)
    chooser = _Chooser(template, encoder, settings, turns)
    own = chooser.detect_reasoning()
    reasoning = chooser.check_reasoning(settings.reasoning_parser, own) if settings.reasoning_parser else own
    # Calls can be read back only with a reasoning parser that reads the rest of the turn.
    around = reasoning if own.unknown and reasoning.name else own
    if settings.tool_call_parser:
        calls = chooser.check_calls(settings.tool_call_parser, around)
    else:
        calls = chooser.detect_calls(around)
    if not settings.reasoning_parser:
        reasoning = reasoning._replace(name=_alias_for(reasoning.name, calls.name))
        if not _combine(reasoning.name, calls.name) or not chooser.path_takes(reasoning.name, None):
            reasoning = Parser(unknown=True)
    if not settings.tool_call_parser and not (
        _combine(reasoning.name, calls.name) and chooser.path_takes(None, calls.name)
    ):
        calls = Parser(unknown=True)
    return Parsers(reasoning, calls, own, turns.plain_calls[0].output if turns.plain_calls else "")


class _Chooser:
    def __init__(self, template: Template, encoder: Encoder, settings: ModelSettings, turns: Turns) -> None:
        self._template, self._vocabulary, self._path = template, encoder.vocabulary, settings.parser_path
        self._turns = turns
        self._reader = Reader(encoder, settings.markers, turns.answers)
        self._blocks = Blocks(template, encoder.vocabulary, self._turns)

    def detect_reasoning(self) -> Parser:
        names = [*_one_name_each(REASONING_FORMATS), *map(name_of, self._blocks.learn())]
        signs = {name: self._sign_of(name) for name in names}
        name = self._best_for_reasoning(name for name in names if signs[name])
        if name := self._or_learnt_series(name):
            return Parser(name)
        reasons = self._template.switches_thinking or Sign.ACTED_ON in signs.values()
        return Parser(unknown=reasons or not self._reader.reads_reasoning(None, self._turns.all))

    def check_reasoning(self, flag: str, own: Parser) -> Parser:
        if flag == "none":
            return Parser()
        if Format.named(flag, None).undeclared_reasoning:
            return Parser(flag)
        name = self._best_for_reasoning(_variants(flag, REASONING_FORMATS))
        # If the template drops reasoning, no sample has any, but a prompt may still open the block.
        block, given = Format.named(own.name, None).block, Format.named(name, None).block
        is_other = block and self._blocks.is_prompted(block) and (not given or given.close != block.close)
        return Parser(name or flag, unknown=not name or bool(is_other))

    def detect_calls(self, reasoning: Parser) -> Parser:
        turns, named = self._turns, _one_name_each(TOOL_FORMATS)
        if not turns.plain_calls:
            return Parser(unknown=self._template.needs.shows_calls)
        if name := self._best_for_calls(named, reasoning):
            return Parser(name)
        format, turn = Format.named(reasoning.name, None), turns.plain_calls[0]
        if format.series and reasoning.name and self._best_for_calls([reasoning.name], reasoning):
            return Parser(reasoning.name)
        text = without_block(turn.output, format.block)
        for calls in learn_calls(text, turn.calls, turns.phrases, short_ids=self._template.needs.wants_short_ids):
            if name := self._best_for_calls([name_of(calls)], reasoning):
                return Parser(name)
        if turns.leaves_quotes_unescaped:  # no format could do better than to read the plain calls
            return Parser(self._best_for_calls(named, reasoning, awkward=False), unknown=True)
        return Parser(unknown=True)

    def check_calls(self, flag: str, reasoning: Parser) -> Parser:
        if flag == "none":
            return Parser()
        if Format.named(None, flag).undeclared_calls or not self._turns.plain_calls:
            return Parser(flag)
        name = self._best_for_calls(_variants(flag, TOOL_FORMATS), reasoning)
        return Parser(name or flag, unknown=not name)

    def path_takes(self, reasoning: str | None, calls: str | None) -> bool:
        """Whether the parser path supports these parsers. The `sglang` path has only SGLang's own."""
        tools = TOOLS if calls else []
        options = Options(reasoning_parser=reasoning, tool_call_parser=calls, tools=tools, parser_path=self._path)
        try:
            Keeper(self._vocabulary, options)
        except ValueError:
            return False
        return True

    def _or_learnt_series(self, other: str | None) -> str | None:
        """Choose between `other` and a learnt series.

        A named format loses only to a series that reads calls it cannot.
        """
        guesses = map(name_of, learn_series(self._turns, short_ids=self._template.needs.wants_short_ids))
        fitting = [name for name in guesses if self._reader.reads_reasoning(name, self._turns.all)]
        if not fitting or (other in REASONING_FORMATS and not self.detect_calls(Parser(other)).unknown):
            return other
        for name in fitting:
            if self._best_for_calls([name], Parser(name)):
                return name
        return other or fitting[-1]

    def _sign_of(self, reasoning: str) -> Sign:
        if self._turns.shows_reasoning:
            return Sign.ACTED_ON
        format = Format.named(reasoning, None)
        if format.series:
            return Sign.IN_TEMPLATE if "".join(format.series.answer) in self._turns.answered else Sign.NONE
        return self._blocks.sign_of(format.block) if format.block else Sign.NONE

    def _best_for_reasoning(self, names: Iterable[str]) -> str | None:
        def evidence(name: str) -> tuple[Sign, bool, int]:
            return self._sign_of(name), name in REASONING_FORMATS, _likeness(Format.named(name, None), self._turns.all)

        fitting = [name for name in names if self._reader.reads_reasoning(name, self._turns.all)]
        return max(sorted(fitting), key=evidence, default=None)

    def _best_for_calls(self, names: Iterable[str], reasoning: Parser, *, awkward: bool = True) -> str | None:
        turns = [*self._turns.plain_calls, *(self._turns.awkward_calls if awkward else ()), *self._turns.answers]
        if reasoning.unknown:
            turns = [turn for turn in turns if not turn.reasoning]
        fitting = [name for name in names if self._reader.reads_calls(name, reasoning.name, turns)]
        return max(sorted(fitting), key=lambda name: _likeness(Format.named(None, name), turns), default=None)


def _combine(reasoning: str | None, calls: str | None) -> bool:
    """Whether two parsers can read one turn together. A series combines only with itself."""
    one, other = Format.named(reasoning, None), Format.named(None, calls)
    if one.series and other.series:
        return one.series == other.series
    return not (one.series and other.calls) and not (one.block and other.series)


def _one_name_each(table: Mapping[str, Block | Calls | Series]) -> list[str]:
    """One name for each distinct declaration, the longest: `glm45` rather than `glm`."""
    return list({table[name]: name for name in sorted(sorted(table, reverse=True), key=len)}.values())


def _likeness(format: Format, turns: Iterable[WrittenTurn]) -> int:
    """Scores how exactly the turns match a format. Parsers ignore white space, but a forced call needs the model's."""
    text = "".join(turn.prompt + turn.output for turn in turns)
    parts = [marker.decode() for marker in format.markers]
    if calls := format.calls:
        name, arguments = PLAIN_CALLS[0]
        layouts = [calls.section_open, calls.tail, calls.section_close, calls.head]
        if not calls.body.holds_name:
            layouts.append((name, *calls.separator))
        if isinstance(calls.body, Tags):
            layouts += [(*calls.body.before_key, min(arguments)), calls.body.before_value, calls.body.after_value]
        parts += map("".join, layouts)
    return sum(len(part) if part in text else -len(part) for part in parts)


def _alias_for(reasoning: str | None, calls: str | None) -> str | None:
    """Choose among a format's aliases. Our parsers treat them alike, but SGLang has a different detector for each."""
    if reasoning not in REASONING_FORMATS:
        return reasoning
    alike = [name for name, declared in REASONING_FORMATS.items() if declared == REASONING_FORMATS[reasoning]]
    return next(name for name in (calls, _PLAIN_DETECTOR, reasoning) if name in alike)


def _variants(flag: str, names: Iterable[str]) -> list[str]:
    return [flag, *(name for name in names if name.startswith(f"{flag}:"))]
