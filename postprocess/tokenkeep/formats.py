"""How each model family writes reasoning and tool calls, under SGLang's names for them.

A layout lists literals in the order that the model writes them. A literal that is white space is written when a
call is forced, and is optional when one is read.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from .options import Options

Layout = tuple[str, ...]


def literals(layout: Layout) -> tuple[bytes, ...]:
    """The literals that a reader must find."""
    return tuple(literal.encode() for literal in layout if literal.strip())


@dataclass(frozen=True)
class Block:
    """Reasoning between two markers."""

    open: str
    close: str

    @property
    def markers(self) -> tuple[bytes, ...]:
        return literals((self.open, self.close))


class Body:
    """How a call's arguments are written. Each kind has its reader in `parsing/bodies`."""

    holds_name: ClassVar[bool] = False

    @property
    def markers(self) -> tuple[bytes, ...]:
        """Its own literals, starting with the one that begins an argument."""
        return ()


@dataclass(frozen=True)
class Envelope(Body):
    """One JSON object that holds the name and the arguments."""

    holds_name = True
    key: str = "arguments"


@dataclass(frozen=True)
class Json(Body):
    """The arguments as one JSON object."""


@dataclass(frozen=True)
class Tags(Body):
    """For each argument: `before_key` KEY `before_value` VALUE `after_value`."""

    before_key: Layout
    before_value: Layout
    after_value: Layout
    pad: str = ""
    """Framing on each side of a value."""
    string_flag: str = ""
    """An attribute after the key, whose true or false says whether the value is a string."""

    @property
    def markers(self) -> tuple[bytes, ...]:
        return literals((*self.before_key, *self.before_value, *self.after_value))


@dataclass(frozen=True, kw_only=True)
class Calls:
    """`section_open` (`head` NAME `separator` body `tail` `between`)... `section_close`. An `Envelope` has no NAME."""

    section_open: Layout = ()
    head: Layout
    separator: Layout = ()
    body: Body
    tail: Layout = ()
    between: str = ""
    section_close: Layout = ()
    numbered: str = ""
    """With this prefix, NAME is written `<prefix>NAME:N`. That is also the call's ID, with N counting over turns."""
    id_marker: str = ""
    """May follow NAME, with an ID of the model's own."""
    short_ids: bool = False
    """The template wants IDs of nine letters and digits."""
    array: bool = False
    """The head may instead be followed by a JSON array of envelopes."""
    bare: bool = False
    """The head is optional for an answer that starts with an envelope naming an offered tool."""

    @property
    def opener(self) -> bytes:
        return literals(self.section_open or self.head)[0]

    @property
    def markers(self) -> tuple[bytes, ...]:
        outer = (*self.section_open, *self.head, *self.separator, *self.tail, *self.section_close)
        return (*literals(outer), *self.body.markers, *literals((self.id_marker,)))


@dataclass(frozen=True)
class Harmony:
    """A turn is a series of messages, each with a header that names its channel and recipient."""

    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    message: str = "<|message|>"
    end: str = "<|end|>"
    call: str = "<|call|>"
    done: str = "<|return|>"

    @property
    def markers(self) -> tuple[bytes, ...]:
        return literals((self.start, self.channel, self.constrain, self.message, self.end, self.call, self.done))

    @property
    def closers(self) -> tuple[bytes, ...]:
        return literals((self.end, self.call, self.done))


THINK = Block("<think>", "</think>")
HARMONY = Harmony()

REASONING_FORMATS: dict[str, Block | Harmony] = {
    **dict.fromkeys(["qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3", "glm45", "kimi_k2", "minimax"], THINK),
    "mistral": Block("[THINK]", "[/THINK]"),
    "gpt-oss": HARMONY,
}

_HERMES = Calls(head=("<tool_call>", "\n"), body=Envelope(), tail=("\n", "</tool_call>"), between="\n")

_GLM = Calls(
    head=("<tool_call>",),
    body=Tags(("<arg_key>",), ("</arg_key>", "<arg_value>"), ("</arg_value>",)),
    tail=("</tool_call>",),
)

_GLM_WITH_NEWLINES = replace(
    _GLM,
    separator=("\n",),
    body=Tags(("<arg_key>",), ("</arg_key>", "\n", "<arg_value>"), ("</arg_value>", "\n")),
    between="\n",
)

_DEEPSEEK = Calls(
    section_open=("<｜tool▁calls▁begin｜>",),
    head=("<｜tool▁call▁begin｜>",),
    separator=("<｜tool▁sep｜>",),
    body=Json(),
    tail=("<｜tool▁call▁end｜>",),
    section_close=("<｜tool▁calls▁end｜>",),
)

TOOL_FORMATS: dict[str, Calls | Harmony] = {
    **dict.fromkeys(["hermes", "qwen", "qwen25"], _HERMES),
    "qwen3_coder": Calls(
        head=("<tool_call>", "\n", "<function="),
        separator=(">", "\n"),
        body=Tags(("<parameter=",), (">",), ("</parameter>", "\n"), pad="\n"),
        tail=("</function>", "\n", "</tool_call>"),
        between="\n",
    ),
    "kimi_k2": Calls(
        section_open=("<|tool_calls_section_begin|>",),
        head=("<|tool_call_begin|>",),
        separator=("<|tool_call_argument_begin|>",),
        body=Json(),
        tail=("<|tool_call_end|>",),
        section_close=("<|tool_calls_section_end|>",),
        numbered="functions.",
    ),
    **dict.fromkeys(["glm45", "glm"], _GLM_WITH_NEWLINES),
    "glm47": _GLM,
    "deepseekv3": replace(
        _DEEPSEEK,
        head=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"),
        separator=("\n", "```json", "\n"),
        tail=("\n", "```", "<｜tool▁call▁end｜>"),
        between="\n",
    ),
    "deepseekv31": _DEEPSEEK,
    "deepseekv32": Calls(
        section_open=("<｜DSML｜function_calls>", "\n"),
        head=('<｜DSML｜invoke name="',),
        separator=('">', "\n"),
        body=Tags(
            ('<｜DSML｜parameter name="',),
            ('">',),
            ("</｜DSML｜parameter>", "\n"),
            string_flag='" string="',
        ),
        tail=("</｜DSML｜invoke>",),
        between="\n",
        section_close=("\n", "</｜DSML｜function_calls>"),
    ),
    "minimax-m2": Calls(
        section_open=("<minimax:tool_call>", "\n"),
        head=('<invoke name="',),
        separator=('">', "\n"),
        body=Tags(('<parameter name="',), ('">',), ("</parameter>", "\n")),
        tail=("</invoke>",),
        between="\n",
        section_close=("\n", "</minimax:tool_call>"),
    ),
    "llama3": Calls(head=("<|python_tag|>",), body=Envelope("parameters"), between="; ", bare=True),
    "mistral": Calls(
        head=("[TOOL_CALLS]",), separator=("[ARGS]",), body=Json(), id_marker="[CALL_ID]", short_ids=True, array=True
    ),
    "gpt-oss": HARMONY,
}


def markers_of(*declarations: Block | Calls | Harmony | None) -> tuple[bytes, ...]:
    """Every literal of these declarations."""
    return tuple(marker for each in declarations if each for marker in each.markers)


@dataclass(frozen=True)
class Format:
    """How one model writes a turn: as a `block` and `calls`, either of which it may lack, or as `harmony`.

    Names are looked up here and nowhere else. One that only SGLang's parsers know has no declaration.
    """

    block: Block | None = None
    calls: Calls | None = None
    harmony: Harmony | None = None
    undeclared_reasoning: bool = False
    undeclared_calls: bool = False

    @classmethod
    def named(cls, reasoning_parser: str | None, tool_call_parser: str | None) -> Self:
        reasoning = REASONING_FORMATS.get(reasoning_parser or "")
        calls = TOOL_FORMATS.get(tool_call_parser or "")
        return cls(
            block=reasoning if isinstance(reasoning, Block) else None,
            calls=calls if isinstance(calls, Calls) else None,
            harmony=next((each for each in (reasoning, calls) if isinstance(each, Harmony)), None),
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
        if found.harmony and (found.block or found.calls):
            raise ValueError(f"the {reasoning} and {calls} parsers cannot be combined")
        return found

    @cached_property
    def markers(self) -> tuple[bytes, ...]:
        return markers_of(self.block, self.calls, self.harmony)

    @property
    def turn_ends(self) -> tuple[bytes, ...]:
        """The markers that can end a turn, though the model's files may not list them as EOS."""
        return self.harmony.closers if self.harmony else ()

    def call_id(self, name: str, number: int, seed: str) -> str:
        """The ID of a conversation's call with this number, in the form that the template wants back.

        Where the family leaves it open, it is derived from `seed`, so that a replay gives the same.
        """
        if self.calls and self.calls.numbered:
            return f"{self.calls.numbered}{name}:{number}"
        digest = hashlib.sha256(seed.encode()).hexdigest()
        if self.calls and self.calls.short_ids:
            return digest[:9]
        return f"call_{digest[:24]}"


def _unknown(what: str, name: str | None, known: list[str]) -> ValueError:
    return ValueError(f"unknown {what} parser {name!r}: choose from {', '.join(known)}, or use the sglang path")
