"""The recording format: one request as JSON Lines. docs/reference/recordings.md describes it.

The structs here are the format. They are apart from `Step` and `Options` so that those can change and files cannot.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from .events import Notice, Step, WarningCode
from .options import MarkerMode, Options, ParserPath
from .vocabulary import Vocabulary

VERSION = 2

Row = list[tuple[float, int]]

_PROMPT_ROWS = ("prompt_alternatives", "prompt_token_scores")


class StoredOptions(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    parser_path: ParserPath = "unified"
    markers: MarkerMode = "token"
    repairs: bool = False
    """The default differs from that of `Options`, because a file without this field was recorded without repairs."""
    tools: tuple[dict[str, Any], ...] = ()
    stop: tuple[str, ...] = ()
    stop_scope: Literal["content", "all"] = "content"
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    separate_reasoning: bool = True
    continue_final_message: bool = False

    @classmethod
    def of(cls, options: Options) -> Self:
        return msgspec.convert(asdict(options), cls)

    def restore(self) -> Options:
        return msgspec.convert(asdict(self), Options)


class StoredStep(Struct, frozen=True, omit_defaults=True):
    ids: list[int]
    logprobs: list[float] = []
    alternatives: list[Row] = []
    finish: Literal["stop", "length", "abort"] | None = None
    weight_versions: list[tuple[int, str]] = []
    meta: dict[str, Any] | None = None
    columns: dict[str, list[Any]] = {}
    """This field was added in version 2."""

    @classmethod
    def of(cls, step: Step) -> Self:
        meta = step.meta
        if meta:
            meta = meta | {name: _plain(meta[name]) for name in meta.keys() & _PROMPT_ROWS}
        columns = {name: _plain(values) for name, values in step.columns.items()}
        versions = list(step.weight_versions)
        return cls(list(step.ids), list(step.logprobs), _plain(step.alternatives), step.finish, versions, meta, columns)

    def restore(self) -> Step:
        # Empty fields are omitted, so that they get the defaults of `Step`.
        return Step(**{name: value for name, value in asdict(self).items() if value or name == "ids"})


class StoredNotice(Struct, frozen=True):
    code: WarningCode
    message: str


class RequestLine(Struct, frozen=True, tag="request"):
    tokenkeep_recording: int
    route: str
    id: str
    created: int
    model: str
    body: Any


class PromptsLine(Struct, frozen=True, tag="prompts", omit_defaults=True):
    prompts: list[list[int]]
    n: int
    options: StoredOptions
    added: list[int]
    special: list[int]
    eos: list[int]
    pieces: dict[int, bytes]
    warnings: list[StoredNotice] = []
    experts_shape: tuple[int, int] | None = None
    """This field was added in version 2."""
    cut_to_context: bool = False


class StepLine(Struct, frozen=True, tag="step", omit_defaults=True):
    choice: int
    position: int
    step: StoredStep
    pieces: dict[int, bytes] = {}
    added: list[int] = []
    special: list[int] = []


class EndLine(Struct, frozen=True, tag="end", omit_defaults=True):
    outcome: Literal["ok", "error", "abandoned"]
    status: int | None = None
    error: dict[str, Any] | None = None


Line = RequestLine | PromptsLine | StepLine | EndLine


class _Version(Struct):
    """A line's version alone. It is decoded first, since a line of a later version may have any shape."""

    tokenkeep_recording: Any = VERSION


_decode_version = msgspec.json.Decoder(_Version).decode
_decode_line = msgspec.json.Decoder(Line).decode


@dataclass(frozen=True)
class Recording:
    request: RequestLine
    prompts: list[list[int]]
    """Empty if the request was refused before it had any."""
    n: int
    options: Options
    vocabulary: Vocabulary
    steps: list[tuple[int, Step]]
    """(choice, step), in the order of arrival."""
    end: EndLine
    warnings: tuple[Notice, ...] = ()
    """The warnings about the request that were known before any token was sampled."""
    experts_shape: tuple[int, int] | None = None
    cut_to_context: bool = False
    """The output had less room than `max_tokens` asked for."""

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Raises `ValueError`, naming the line, for a file that is torn, damaged or of a later version."""
        lines = list(_lines(path))
        if not lines:
            raise ValueError(f"{path}, line 1: the file is empty")
        (first, request), (last, end) = lines[0], lines[-1]
        if not isinstance(request, RequestLine):
            raise ValueError(f"{path}, line {first}: a recording starts with its request")
        if not isinstance(end, EndLine):
            raise ValueError(f"{path}, line {last}: the recording is torn: no end line follows")
        head = PromptsLine([], 1, StoredOptions(), [], [], [], {})
        steps = []
        counts: Counter[int] = Counter()
        for number, line in lines[1:-1]:
            if isinstance(line, PromptsLine) and not head.prompts:
                head = line
            elif isinstance(line, StepLine) and 0 <= line.choice < len(head.prompts) * head.n:
                if line.position != counts[line.choice]:
                    raise ValueError(f"{path}, line {number}: a step before this one is missing or repeated")
                counts[line.choice] += len(line.step.ids)
                head.pieces.update(line.pieces)
                head.added.extend(line.added)
                head.special.extend(line.special)
                if missing := tokens_in(line.step).difference(head.pieces):
                    raise ValueError(f"{path}, line {number}: the bytes of token {min(missing)} are not recorded")
                steps.append((line.choice, line.step.restore()))
            else:
                raise ValueError(f"{path}, line {number}: this line is out of place")
        vocabulary = Vocabulary(head.pieces, added=head.added, special=head.special, eos=head.eos)
        warnings = tuple(Notice(each.code, each.message) for each in head.warnings)
        options, shape = head.options.restore(), head.experts_shape
        return cls(request, head.prompts, head.n, options, vocabulary, steps, end, warnings, shape, head.cut_to_context)

    def steps_of(self, choice: int) -> list[Step]:
        return [step for index, step in self.steps if index == choice]


def tokens_in(step: StoredStep) -> set[int]:
    """Every ID whose bytes a reply may need for this step."""
    rows = [*step.alternatives, *filter(None, (step.meta or {}).get("prompt_alternatives", ()))]
    return {*step.ids, *(token for row in rows for _, token in row)}


def _plain(values: Iterable[Any]) -> list[Any]:
    """Rows may be of compact types that JSON does not know."""
    return [value if isinstance(value, int | float) else list(value) for value in values]


def _lines(path: str | PathLike[str]) -> Iterator[tuple[int, Line]]:
    text = Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            if (version := _decode_version(line).tokenkeep_recording) not in (1, VERSION):
                problem = f"this tokenkeep reads up to version {VERSION}, not {version!r}"
                raise ValueError(f"{path}, line {number}: {problem}")
            yield number, _decode_line(line)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ValueError(f"{path}, line {number}: the recording is torn or damaged: {error}") from None
