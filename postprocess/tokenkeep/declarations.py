"""The types in which a model's output format is declared. They drive the parsers and the grammars for forced calls.

A layout lists literals in the order that the model writes them. A literal that is white space is written when a call is
forced, and is optional when a call is read.
"""

from typing import ClassVar

from msgspec import Struct

Layout = tuple[str, ...]


def literals(layout: Layout) -> tuple[bytes, ...]:
    """The literals that a reader must find."""
    return tuple(literal.encode() for literal in layout if literal.strip())


class _Declared(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag=True):
    """Recordings hold declarations as JSON, so a field may be added with a default, and none may change."""


class Block(_Declared, frozen=True):
    """Reasoning between two markers, and any markers around the answer that follows it."""

    open: str
    close: str
    answer_open: str = ""
    answer_close: str = ""
    turn_close: str = ""
    """The marker that comes after the answer and any calls, before the EOS."""
    lone_close: bool = False
    """A turn that has no reasoning may begin with `close` alone."""
    closed_by_openers: bool = False
    """Whether the opener of the answer or of a call also ends the reasoning. If not, it is read as a mere mention."""

    def __post_init__(self) -> None:
        if not self.open.strip() or not self.close.strip():
            raise ValueError("a block needs an opener and a closer")

    @property
    def pair(self) -> tuple[bytes, bytes]:
        return self.open.encode(), self.close.encode()

    @property
    def markers(self) -> tuple[bytes, ...]:
        return literals((self.open, self.close, self.answer_open, self.answer_close, self.turn_close))


class _Body(_Declared, frozen=True):
    """How a call's arguments are written. Each kind has its reader in `parsing/bodies`."""

    holds_name: ClassVar[bool] = False

    @property
    def markers(self) -> tuple[bytes, ...]:
        """The body's own literals, starting with the one that begins an argument."""
        return ()


class Envelope(_Body, frozen=True):
    """One JSON object that holds the name and the arguments."""

    holds_name = True
    key: str = "arguments"
    name_key: str = "name"
    id_key: str = ""
    """The key of a call ID that the model numbers itself. It comes first in the object."""
    compact: bool = False
    """No space follows a colon or a comma."""


class Json(_Body, frozen=True):
    """The arguments as one JSON object."""


class Tags(_Body, frozen=True):
    """For each argument: `before_key` KEY `before_value` VALUE `after_value`."""

    before_key: Layout
    before_value: Layout
    after_value: Layout
    pad: str = ""
    """White space that the format puts on each side of a value, and that is not part of the value."""
    string_flag: str = ""
    """An attribute after the key, whose true or false says whether the value is a string."""
    type_flag: str = ""
    """An attribute after the key, which names the value's type."""
    escaped: bool = False
    """Keys and the call's name are escaped as in HTML."""
    python_values: bool = False
    """Lists and objects are written as Python prints them."""
    json_values: bool = False
    """Every value is JSON, a string too."""
    around_text: Layout = ()
    """The two literals that may enclose a string, as in XML's CDATA."""
    around_json: Layout = ()
    """The two literals around a JSON object that the model may write in place of the tags."""

    def __post_init__(self) -> None:
        if not all(map(literals, (self.before_key, self.before_value, self.after_value))):
            raise ValueError("tags need a literal before the key, before the value and after the value")

    @property
    def markers(self) -> tuple[bytes, ...]:
        return literals((*self.before_key, *self.before_value, *self.after_value, *self.around_json))


class NestedTags(_Body, frozen=True):
    """`<KEY>`VALUE`</KEY>`, with `prefix` before every tag. Objects nest, and an array is a series of `<item>`."""

    prefix: str

    @property
    def markers(self) -> tuple[bytes, ...]:
        return (f"{self.prefix}<".encode(),)


class Python(_Body, frozen=True):
    """`(KEY=VALUE, ...)`, with the literals of Python or of JSON."""

    quote: str = '"'
    json_words: bool = False
    """The model writes `true` for `True`. The parser accepts both spellings, and both kinds of quote."""
    all_quoted: bool = False
    """Any value may be printed between quotes with nothing escaped, as in `ids="[1, 2]"`."""

    @property
    def markers(self) -> tuple[bytes, ...]:
        return (b"(",)


class Braces(_Body, frozen=True):
    """Like JSON, but keys are bare, and a string stands raw between two of `quote`."""

    quote: str

    @property
    def markers(self) -> tuple[bytes, ...]:
        return b"{", self.quote.encode()


Body = Envelope | Json | Tags | NestedTags | Python | Braces


class Calls(_Declared, frozen=True, kw_only=True):
    """`section_open` (`head` NAME `separator` body `tail` `between`)... `section_close`. An `Envelope` has no NAME."""

    section_open: Layout = ()
    head: Layout = ()
    separator: Layout = ()
    body: Body
    tail: Layout = ()
    between: str = ""
    section_close: Layout = ()
    numbered: str = ""
    """With this prefix, NAME is written `<prefix>NAME:N`. That is also the call's ID, with N counting over turns."""
    id_marker: str = ""
    """A marker that may follow NAME, and that introduces an ID of the model's own."""
    name_marker: str = ""
    """The marker before NAME, in formats where the model writes an ID of its own after the head."""
    index_marker: str = ""
    """A marker that follows NAME, and that introduces the call's number in its turn."""
    short_ids: bool = False
    """The template wants IDs of nine letters and digits."""
    array: bool = False
    """The head may instead be followed by a JSON array of envelopes."""
    bare: bool = False
    """A call to an offered tool may omit its opener. An envelope may do so only at the start of the answer."""
    other_openers: tuple[str, ...] = ()
    """The section openers of the family's other versions. They are accepted only when repairs are on."""

    def __post_init__(self) -> None:
        if not literals(self.section_open or self.head):
            raise ValueError("calls need a literal that opens them")
        if literals(self.section_close) and not literals(self.section_open):
            raise ValueError("a section's closer needs an opener")
        if isinstance(self.body, Tags | NestedTags) and not literals(self.tail):
            raise ValueError("tags need a tail, which shows where they end")

    @property
    def is_list(self) -> bool:
        """Whether calls are list items in a section: they have no marker of their own, or commas separate them."""
        has_marker = bool(literals(self.head)) and not self.head[0].startswith("{")
        return bool(self.section_open) and (not has_marker or bool(self.between.strip()))

    @property
    def opener(self) -> bytes:
        return literals(self.section_open or self.head)[0]

    @property
    def inner_opener(self) -> tuple[bytes, ...]:
        """The literal after the opener, if there is one before the name."""
        return literals((*self.section_open, *self.head))[1:2]

    @property
    def markers(self) -> tuple[bytes, ...]:
        outer = (*self.section_open, *self.head, *self.separator, *self.tail, *self.section_close)
        return *literals(outer), *self.body.markers, *literals((self.id_marker, self.name_marker, self.index_marker))


class Series(_Declared, frozen=True, kw_only=True):
    """A turn is a series of messages: `start` `role` header body `end`. A header's last literal opens the body."""

    start: str
    role: str = ""
    reasoning: Layout
    answer: Layout
    before_name: Layout = ()
    after_name: Layout = ()
    """A call's header is `before_name`, the tool's name, and then these literals."""
    recipient: str = ""
    """The text before the tool's name in a header, such as `to=`.

    If it is empty, the opener of `calls` ends a call's header.
    """
    namespace: str = ""
    """An optional prefix between `recipient` and the tool's name, such as `functions.`."""
    not_tools: tuple[str, ...] = ()
    """The recipients that mean reasoning or text rather than a tool, such as `self` and `user`."""
    calls: Calls | None = None
    """The body of a call's message. Without this, it is the arguments in JSON."""
    end: str
    turn_ends: tuple[str, ...] = ()
    """The markers that replace `end` in a turn's last message."""
    header_markers: tuple[str, ...] = ()
    """Markers that begin a header even where `start` or the previous message's `end` is missing."""
    between: str = ""
    """White space before `start`."""
    unnamed: bool = False
    """A call's header does not name the tool."""
    grouped: bool = False
    """All calls are in one message."""

    def __post_init__(self) -> None:
        if not all(map(literals, (self.reasoning[-1:], self.answer[-1:], (self.start,), (self.end,)))):
            raise ValueError("a series needs a start, an end, and a literal that ends each kind of header")

    @property
    def closers(self) -> tuple[bytes, ...]:
        return literals((self.end, *self.turn_ends))

    @property
    def body_openers(self) -> tuple[bytes, ...]:
        of_calls = literals(self.after_name[-1:]) or ((self.calls.opener,) if self.calls else ())
        return tuple(dict.fromkeys((*literals((self.reasoning[-1], self.answer[-1])), *of_calls)))

    @property
    def markers(self) -> tuple[bytes, ...]:
        headers = (self.start, *self.reasoning, *self.answer, *self.before_name, *self.after_name)
        tags = (literal for literal in literals(headers) if literal.startswith(b"<"))
        return tuple(dict.fromkeys((*tags, *self.closers, *(self.calls.markers if self.calls else ()))))


def markers_of(*declarations: Block | Calls | Series | None) -> tuple[bytes, ...]:
    """Every literal of these declarations."""
    return tuple(marker for each in declarations if each for marker in each.markers)
