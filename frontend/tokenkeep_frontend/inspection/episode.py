"""An episode's samples as stretches of text, with the trained tokens marked."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from rich.console import Console
from rich.text import Text

from ..core.sample import Sample, SampleTurn, with_ranges
from ..episodes.records import Error
from ..episodes.samples import samples_of
from ..episodes.tree import Tree
from ..terminal import printable
from .report import Token
from .text_view import COLOURS


@dataclass
class Stretch:
    label: str
    text: str = ""
    """Of a stretch that is not trained."""
    tokens: tuple[Token, ...] = ()
    """Of one that is."""


@dataclass
class EpisodeReport:
    title: str
    errors: list[str]
    samples: list[tuple[str, list[Stretch]]]
    """Each with its heading."""


def report_on_episode(tree: Tree, pieces: dict[int, bytes]) -> EpisodeReport:
    episode = tree.episode
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    samples = [(_heading(each), list(_stretches(each, pieces))) for each in samples_of(tree)]
    return EpisodeReport(f"Episode {episode.id}: {episode.status}, {reward}", list(map(_error, tree.errors)), samples)


def show_episode(report: EpisodeReport) -> None:
    """A bar marks the trained lines, so that they stand out without colour too."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(printable(report.title), style="bold")
    for error in report.errors:
        console.print(printable(error), style="red")
    for heading, stretches in report.samples:
        console.print(f"\n{printable(heading)}", style="bold")
        for stretch in stretches:
            console.print(f"\n  {printable(stretch.label)}", style="bold" if stretch.tokens else "dim")
            parts = [(token.text or "", COLOURS.get(token.part, "")) for token in stretch.tokens]
            text = Text.assemble(
                *((printable(words, "\n"), style) for words, style in parts or [(stretch.text, "dim")])
            )
            for line in text.split("\n"):
                console.print(Text("  ┃ " if stretch.tokens else "    ") + line)


def _error(error: Error) -> str:
    when = datetime.fromtimestamp(error.time, UTC)
    return f"Error {error.status}, {error.code}, at {when:%Y-%m-%d %H:%M:%S} UTC: {error.message}"


def _heading(sample: Sample) -> str:
    role = f"{sample.role} {sample.agent}" if sample.agent else sample.role
    heading = f"Sample {sample.number}, {role}: {len(sample):,} tokens, {sample.trained_tokens():,} trained"
    if sample.branch:
        heading += f"; {sample.branch.reason} at message {sample.branch.message}"
        if sample.branch.sample is not None:
            heading += f" of sample {sample.branch.sample}"
    return heading


def _stretches(sample: Sample, pieces: dict[int, bytes]) -> Iterator[Stretch]:
    def given(label: str, ids: list[int], end: int) -> Stretch:
        text = b"".join(pieces[token] for token in ids).decode(errors="backslashreplace")
        return Stretch(f"{label}, tokens {end - len(ids):,} to {end:,}", text)

    for number, (turn, start, end) in enumerate(with_ranges(sample.turns()), 1):
        if len(turn.given):
            yield given("given", turn.given.tolist(), start)
        if start < end and number <= sample.shared:
            yield given(f"turn {number}, trained in another sample", turn.sampled.tolist(), end)
            continue
        facts = [f"turn {number}, trained, tokens {start:,} to {end:,}, {turn.finish_reason}"]
        facts += [f"weights {each.version}" for each in turn.weight_versions]
        facts += [f"warning {each['code']}" for each in turn.warnings]
        yield Stretch(", ".join(facts), tokens=tuple(_tokens(turn, pieces)))


def _tokens(turn: SampleTurn, pieces: dict[int, bytes]) -> Iterator[Token]:
    """A character of several tokens is shown with the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    parts = {position: span.kind for span in turn.spans or () for position in range(*span.tokens)}
    for position, (token, logprob) in enumerate(zip(turn.sampled.tolist(), turn.column("logprobs"), strict=True)):
        text = decoder.decode(pieces[token], final=position == len(turn.sampled) - 1)
        yield Token(token, text, logprob, parts.get(position, "unknown"))
