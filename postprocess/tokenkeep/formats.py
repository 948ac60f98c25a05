"""From parsers' names to the declarations that they stand for."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import msgspec

from .declarations import Block, Calls, Series, literals, markers_of
from .families import REASONING_FORMATS, TOOL_FORMATS
from .options import Options


def name_of(declaration: Block | Calls | Series) -> str:
    """A declaration's JSON, which is accepted wherever a parser's name is."""
    return msgspec.json.encode(declaration).decode()


@lru_cache(maxsize=256)
def _spelled_out(name: str) -> Block | Calls | Series:
    try:
        declaration: Block | Calls | Series = msgspec.json.decode(name, type=Block | Calls | Series)
    except msgspec.DecodeError as error:
        raise ValueError(f"a parser's declaration cannot be read: {error}") from None
    return declaration


@dataclass(frozen=True)
class Format:
    """How one model writes a turn: as a `block` and `calls`, either of which it may lack, or as a `series`.

    Parser names are looked up here and nowhere else. A name that only SGLang's parsers know has no declaration.
    """

    block: Block | None = None
    calls: Calls | None = None
    series: Series | None = None
    undeclared_reasoning: bool = False
    undeclared_calls: bool = False

    @classmethod
    def named(cls, reasoning_parser: str | None, tool_call_parser: str | None) -> Self:
        reasoning, calls = _look_up(reasoning_parser, REASONING_FORMATS), _look_up(tool_call_parser, TOOL_FORMATS)
        if isinstance(reasoning, Calls) or isinstance(calls, Block):
            raise ValueError("a reasoning parser is declared as a Block, and a tool-call parser as Calls")
        if isinstance(reasoning, Series) and isinstance(calls, Series) and reasoning != calls:
            raise _not_combined(reasoning_parser, tool_call_parser)
        return cls(
            block=reasoning if isinstance(reasoning, Block) else None,
            calls=calls if isinstance(calls, Calls) else None,
            series=next((each for each in (reasoning, calls) if isinstance(each, Series)), None),
            undeclared_reasoning=reasoning_parser is not None and reasoning is None,
            undeclared_calls=tool_call_parser is not None and calls is None,
        )

    @classmethod
    def of(cls, options: Options) -> Self:
        """Raises `ValueError` if the parser path cannot read what the options name."""
        reasoning, calls = options.reasoning_parser, options.tool_call_parser
        found = cls.named(reasoning, calls)
        if options.parser_path == "sglang":
            return found
        if found.undeclared_reasoning:
            raise _unknown("reasoning", reasoning, list(REASONING_FORMATS))
        if found.undeclared_calls:
            raise _unknown("tool-call", calls, list(TOOL_FORMATS))
        if found.series and (found.block or found.calls):
            raise _not_combined(reasoning, calls)
        return found

    @cached_property
    def markers(self) -> tuple[bytes, ...]:
        return markers_of(self.block, self.calls, self.series)

    @property
    def after_reasoning(self) -> tuple[bytes, ...]:
        """The openers that end a block's reasoning even if its closer is missing."""
        if not self.block or not self.block.closed_by_openers:
            return ()
        of_calls = (self.calls.opener,) if self.calls else ()
        return *literals((self.block.answer_open,)), *of_calls

    @property
    def turn_ends(self) -> tuple[bytes, ...]:
        """The markers that can end a turn, though the model's files may not list them as EOS."""
        return self.series.closers if self.series else ()

    def call_id(self, name: str, number: int, seed: str) -> str:
        """The ID of a conversation's call with this number, in the form that the template wants back.

        If the family prescribes no ID, it is derived from `seed`, so that a replay gives the same ID.
        """
        if self.calls and self.calls.numbered:
            return f"{self.calls.numbered}{name}:{number}"
        digest = hashlib.sha256(seed.encode()).hexdigest()
        if self.calls and self.calls.short_ids:
            return digest[:9]
        return f"call_{digest[:24]}"


def _look_up(name: str | None, table: Mapping[str, Block | Calls | Series]) -> Block | Calls | Series | None:
    return _spelled_out(name) if name and name.startswith("{") else table.get(name or "")


def _not_combined(reasoning: str | None, calls: str | None) -> ValueError:
    return ValueError(f"the {reasoning} and {calls} parsers cannot be combined")


def _unknown(what: str, name: str | None, known: list[str]) -> ValueError:
    return ValueError(f"unknown {what} parser {name!r}: choose from {', '.join(known)}, or use the sglang path")
