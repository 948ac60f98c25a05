"""The recording format: one request as JSON Lines. docs/recordings.md describes it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from .events import Alternatives, Step, updated_versions
from .options import Options
from .vocabulary import Vocabulary

VERSION = 1


class RequestLine(Struct, tag="request"):
    tokenkeep_recording: int
    route: str
    id: str
    created: int
    model: str
    body: Any


class PromptsLine(Struct, tag="prompts"):
    prompts: list[list[int]]
    n: int
    options: Options
    added: list[int]
    special: list[int]
    eos: list[int]
    pieces: dict[int, bytes]


class StepLine(Struct, tag="step", omit_defaults=True):
    choice: int
    position: int
    step: Step
    pieces: dict[int, bytes] = {}
    added: list[int] = []
    special: list[int] = []


class EndLine(Struct, tag="end", omit_defaults=True):
    outcome: Literal["ok", "error", "abandoned"]
    status: int | None = None
    error: dict[str, Any] | None = None


Line = RequestLine | PromptsLine | StepLine | EndLine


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
        plan = PromptsLine([], 1, Options(), [], [], [], {})
        steps = []
        counts: Counter[int] = Counter()
        for number, line in lines[1:-1]:
            if isinstance(line, PromptsLine) and not plan.prompts:
                plan = line
            elif isinstance(line, StepLine) and 0 <= line.choice < len(plan.prompts) * plan.n:
                if line.position != counts[line.choice]:
                    raise ValueError(f"{path}, line {number}: a step before this one is missing or repeated")
                counts[line.choice] += len(line.step.ids)
                plan.pieces.update(line.pieces)
                plan.added += line.added
                plan.special += line.special
                if missing := tokens_in(line.step) - plan.pieces.keys():
                    raise ValueError(f"{path}, line {number}: the bytes of token {min(missing)} are not recorded")
                steps.append((line.choice, line.step))
            else:
                raise ValueError(f"{path}, line {number}: this line is out of place")
        vocabulary = Vocabulary(plan.pieces, added=plan.added, special=plan.special, eos=plan.eos)
        return cls(request, plan.prompts, plan.n, plan.options, vocabulary, steps, end)

    def steps_of(self, choice: int) -> list[Step]:
        return [step for index, step in self.steps if index == choice]


def tokens_in(step: Step) -> set[int]:
    """Every ID whose bytes a reply may need for this step."""
    rows = [*step.alternatives, *filter(None, (step.meta or {}).get("prompt_alternatives", ()))]
    return {*step.ids, *(token for row in rows for _, token in row)}


def merge(steps: Sequence[Step]) -> Step:
    """One step that says what these say."""
    ids: list[int] = []
    logprobs: list[float] = []
    alternatives: list[Alternatives] = []
    whole = Step(ids, logprobs, alternatives)
    for step in steps:
        ids += step.ids
        logprobs += step.logprobs
        alternatives += step.alternatives
        whole.finish = step.finish
        if step.weight_versions:
            whole.weight_versions = updated_versions(whole.weight_versions, step.weight_versions)
        if step.meta:
            whole.meta = (whole.meta or {}) | step.meta
    return whole


def regroup(steps: Sequence[Step], cuts: Iterable[int]) -> list[Step]:
    """The same tokens in other steps, a new one starting at each position in `cuts`."""
    whole = merge(steps)
    starts = [0, *(cut for cut in cuts if 0 < cut < len(whole.ids))]
    regrouped = [
        Step(whole.ids[start:end], whole.logprobs[start:end], whole.alternatives[start:end])
        for start, end in zip(starts, [*starts[1:], len(whole.ids)], strict=True)
    ]
    regrouped[0].weight_versions, regrouped[0].meta = whole.weight_versions, whole.meta
    regrouped[-1].finish = whole.finish
    return regrouped


def _lines(path: str | PathLike[str]) -> Iterator[tuple[int, Line]]:
    text = Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = msgspec.json.decode(line, type=dict[str, Any])
            if (version := fields.get("tokenkeep_recording", VERSION)) != VERSION:
                raise ValueError(f"{path}, line {number}: this tokenkeep reads version {VERSION}, not {version!r}")
            yield number, msgspec.convert(fields, Line, str_keys=True)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ValueError(f"{path}, line {number}: the recording is torn or damaged: {error}") from None
