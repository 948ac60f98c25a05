"""Run a recorded or scripted stream in a test, under every grouping of its tokens."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations, zip_longest
from os import PathLike
from typing import Any, Literal, Self

import msgspec

from .columns import Columns, as_fields, columns_of, cut
from .completion import Completion
from .events import Delta, Step, Text, TokenError
from .formats import Format
from .keeper import Keeper
from .options import Options
from .recording import Recording
from .steps import merge, regroup
from .vocabulary import Vocabulary

__all__ = ["Stream"]

_EOS = b"<eos>"
_ALL_GROUPINGS_UP_TO = 9


@dataclass(frozen=True)
class Stream:
    """One choice's tokens, with all that is needed to read them."""

    vocabulary: Vocabulary
    options: Options
    prompt_ids: Sequence[int]
    steps: Sequence[Step]

    @classmethod
    def load(cls, path: str | PathLike[str], choice: int = 0) -> Self:
        """A choice of a file that `tokenkeep serve --record` wrote."""
        recording = Recording.load(path)
        if not (steps := recording.steps_of(choice)):
            raise ValueError(f"{path} has no tokens for choice {choice}")
        if isinstance(body := recording.request.body, dict) and body.get("resume_token_ids"):
            raise ValueError(f"{path} has only the end of an output, after resume_token_ids: use `tokenkeep replay`")
        return cls(recording.vocabulary, recording.options, recording.prompts[choice // recording.n], steps)

    @classmethod
    def script(
        cls,
        output: str | Sequence[str | bytes],
        *,
        prompt: str = "",
        finish: Literal["stop", "length", "abort"] = "stop",
        **options: Any,
    ) -> Self:
        """Make up tokens, each with a logprob of its own. With `finish="stop"`, an EOS follows.

        A string is split into words and the parsers' markers. A list gives the tokens one by one.
        """
        chosen = Options(**options)
        format = Format.named(chosen.reasoning_parser, chosen.tool_call_parser)
        markers = [marker for marker in format.markers if re.fullmatch(rb"<.+>|\[.+\]", marker)]
        token = re.compile(b"|".join([*map(re.escape, markers), rb" ?\w+|[\xc0-\xff][\x80-\xbf]*|."]), re.DOTALL)
        given = token.findall(output.encode()) if isinstance(output, str) else output
        pieces = [piece.encode() if isinstance(piece, str) else piece for piece in given]
        prompt_pieces = token.findall(prompt.encode())
        table = {piece: number for number, piece in enumerate(dict.fromkeys([*markers, *prompt_pieces, *pieces]), 1)}
        vocabulary = Vocabulary(
            {0: _EOS, **{number: piece for piece, number in table.items()}},
            added=[table[marker] for marker in markers],
            special=[0],
            eos=[0],
        )
        ids = [table[piece] for piece in pieces] + [0] * (finish == "stop")
        step = Step(ids, [-(position + 1) / 64 for position in range(len(ids))], finish=finish)
        steps = regroup([step], range(len(ids)))
        return cls(vocabulary, chosen, [table[piece] for piece in prompt_pieces], steps)

    def with_options(self, **changes: Any) -> Self:
        """The same tokens, read in another way: `parser_path="jail"`, say."""
        return replace(self, options=Options(**msgspec.structs.asdict(self.options) | changes))

    def groupings(self) -> Iterator[Self]:
        """The same tokens in other steps: in every way if they are few, else in many regular and seeded ways."""
        count = len(merge(self.steps).ids)
        inner = range(1, count)
        ways: list[Sequence[int]]
        if count <= _ALL_GROUPINGS_UP_TO:
            ways = [cuts for size in range(count or 1) for cuts in combinations(inner, size)]
        else:
            chance = random.Random(count)
            ways = [(), *(range(0, count, size) for size in range(1, 9))]
            ways += [[cut] for cut in inner[:: count // 32 + 1]]
            ways += [sorted(chance.sample(inner, chance.randint(2, count // 2))) for _ in range(8)]
        return (replace(self, steps=regroup(self.steps, cuts)) for cuts in ways)

    def deltas(self) -> list[Delta]:
        """What a `Keeper` gives for each step, through the finish."""
        keeper, deltas = Keeper(self.vocabulary, self.options, self.prompt_ids), []
        for step in self.steps:
            deltas.append(keeper.feed(step))
            if deltas[-1].finish:
                break
        return deltas

    def assert_laws(self) -> Completion:
        """Check the five laws under every grouping, and return what they all add up to."""
        __tracebackhide__ = True
        wanted = self._checked()
        for other in self.groupings():
            other._assert_same(other._checked(), wanted)
        self._assert_loud()
        return wanted

    def _checked(self) -> Completion:
        deltas = self.deltas()
        read = Completion.of(deltas)
        self._assert_complete(read)
        if read.finish.spans is not None:
            self._assert_exact(read)
            self._assert_in_step(deltas, read)
        return read

    def _assert_complete(self, read: Completion) -> None:
        sampled, stop = merge(self.steps), read.finish.stop
        kept = len(sampled.ids)
        if stop and isinstance(matched := read.finish.matched, str):
            offsets = list(accumulate((len(self.vocabulary.pieces[token]) for token in sampled.ids), initial=0))
            end = offsets[stop.token] + stop.byte + len(matched.encode())
            kept = next((count for count, offset in enumerate(offsets) if offset >= end), kept)
            # A match may bridge hidden tokens, and so end later than its length says.
            if not self.vocabulary.special.isdisjoint(sampled.ids[stop.token : kept]):
                kept = max(kept, len(read.ids))
        got = zip_longest(*_comparable(columns_of(read)).values())
        wanted = zip_longest(*_comparable(cut(columns_of(sampled), 0, kept)).values())
        for position, (one, other) in enumerate(zip_longest(got, wanted)):
            if one != other:
                raise self._broken("1 (complete)", position, f"got {one}, where the engine sent {other}")

    def _assert_exact(self, read: Completion) -> None:
        raw, spans, offset = self.vocabulary.join(read.ids), read.finish.spans or [], 0
        for span in spans:
            if span.bytes[0] != offset or span.bytes[1] <= offset:
                raise self._broken("2 (exact)", span.tokens[0], f"{span} does not go on from byte {offset}")
            offset = span.bytes[1]
        if offset != len(raw):
            raise self._broken("2 (exact)", len(read.ids) - 1, f"the spans end at byte {offset} of {len(raw)}")
        for kind, text in ("content", read.content), ("reasoning", read.reasoning):
            for span in (span for span in spans if span.kind == kind):
                piece = raw[slice(*span.bytes)].decode(errors="replace")
                if not text.startswith(piece):
                    raise self._broken("2 (exact)", span.tokens[0], f"the {kind} has {text[:80]!r} for {piece[:80]!r}")
                text = text[len(piece) :]  # noqa: PLW2901
            if text:
                raise self._broken("2 (exact)", len(read.ids) - 1, f"the {kind} ends in {text[:80]!r}, from no token")

    def _assert_in_step(self, deltas: list[Delta], read: Completion) -> None:
        ends = list(accumulate(len(self.vocabulary.pieces[token]) for token in read.ids))
        sent = 0
        for delta in deltas:
            texts = [event for event in delta.events if isinstance(event, Text)]
            if texts and sent and texts[0].start < ends[sent - 1]:
                raise self._broken("4 (in step)", sent - 1, "it was sent ahead of its text")
            sent += len(delta.ids)
            # A token with no bytes may arrive after the text that ends where it does.
            if texts and sent < len(ends) and ends[sent] <= texts[-1].end and ends[sent] > (sent and ends[sent - 1]):
                raise self._broken("4 (in step)", sent, "it was not sent with its text")

    def _assert_same(self, read: Completion, wanted: Completion) -> None:
        facts, other_facts = _facts(read), _facts(wanted)
        if names := [name for name in facts if facts[name] != other_facts[name]]:
            pairs = zip(read.finish.spans or (), wanted.finish.spans or (), strict=False)
            position = next((min(a.tokens[1], b.tokens[1]) for a, b in pairs if a != b), len(read.ids) - 1)
            difference = f"{names[0]} is {facts[names[0]]!r:.200}, but was {other_facts[names[0]]!r:.200}"
            raise self._broken("3 (chunk-blind)", position, difference)

    def _assert_loud(self) -> None:
        """A step that lacks a value of any column must raise, and so must the sound step that follows it."""
        whole = merge(self.steps)
        sound = columns_of(whole)
        # If the only token loses its value, the column is simply absent, which is no error.
        names = [name for name in sound if name != "ids"] if len(whole.ids) > 1 else []
        for name in names:
            keeper = Keeper(self.vocabulary, self.options, self.prompt_ids)
            damaged = Step(**as_fields(sound | {name: sound[name][:-1]}))
            if not _raises(keeper, damaged):
                raise self._broken("5 (loud)", len(whole.ids) - 1, f"a step with too few {name} was taken")
            if not _raises(keeper, whole):
                raise self._broken("5 (loud)", 0, "the keeper went on after a failure")

    def _broken(self, law: str, position: int, problem: str) -> AssertionError:
        piece = self.vocabulary.join(merge(self.steps).ids[position : position + 1])
        sizes = [len(step.ids) for step in self.steps]
        return AssertionError(f"law {law} is broken at token {position} {piece!r}: {problem} (steps of {sizes!s:.80})")


def _raises(keeper: Keeper, step: Step) -> bool:
    try:
        keeper.feed(step)
    except TokenError:
        return True
    return False


def _comparable(columns: Columns) -> Columns:
    """Rows that are arrays do not compare with `==`."""
    return {name: [row.tolist() if hasattr(row, "tolist") else row for row in rows] for name, rows in columns.items()}


def _facts(read: Completion) -> dict[str, Any]:
    facts = msgspec.structs.asdict(read) | msgspec.structs.asdict(read.finish)
    del facts["finish"], facts["columns"]  # the first law has compared those
    return facts | {"stop": read.finish.stop and msgspec.structs.replace(read.finish.stop, discarded_tokens=0)}
