"""How each model family writes reasoning and tool calls, under SGLang's names for them.

A layout lists literals in the order that the model writes them. A literal that is white space is written when a
call is forced, and is optional when one is read.
"""

from dataclasses import dataclass, replace

Layout = tuple[str, ...]


def literals(layout: Layout) -> tuple[bytes, ...]:
    """The literals that a reader must find."""
    return tuple(literal.encode() for literal in layout if literal.strip())


@dataclass(frozen=True)
class Block:
    """Reasoning between two markers."""

    open: str
    close: str


@dataclass(frozen=True)
class Envelope:
    """One JSON object that holds the name and the arguments."""

    key: str = "arguments"


@dataclass(frozen=True)
class Json:
    """The arguments as one JSON object."""


@dataclass(frozen=True)
class Tags:
    """For each argument: `before_key` KEY `before_value` VALUE `after_value`."""

    before_key: Layout
    before_value: Layout
    after_value: Layout
    pad: str = ""
    """Framing on each side of a value."""
    string_flag: str = ""
    """An attribute after the key, whose true or false says whether the value is a string."""


@dataclass(frozen=True, kw_only=True)
class Calls:
    """`section_open` (`head` NAME `separator` body `tail` `between`)... `section_close`. An `Envelope` has no NAME."""

    section_open: Layout = ()
    head: Layout
    separator: Layout = ()
    body: Envelope | Json | Tags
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
        tags = self.body
        inner = (*tags.before_key, *tags.before_value, *tags.after_value) if isinstance(tags, Tags) else ()
        outer = (*self.section_open, *self.head, *self.separator, *self.tail, *self.section_close)
        return literals((*outer, *inner, self.id_marker))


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


def markers_of(*formats: Block | Calls | Harmony | None) -> tuple[bytes, ...]:
    """Every literal of these formats."""
    found: list[bytes] = []
    for each in formats:
        if each:
            found += literals((each.open, each.close)) if isinstance(each, Block) else each.markers
    return tuple(found)
