"""An episode's samples as stretches of text, with the trained tokens marked."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from ..episodes.records import Tokens
from ..episodes.samples import Sample, samples_of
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
    samples: list[tuple[str, list[Stretch]]]
    """Each with its heading."""


def report_on_episode(tree: Tree) -> EpisodeReport:
    episode, pieces = tree.episode, tree.pieces()
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    samples = [(_heading(each), list(_stretches(each, pieces))) for each in samples_of(tree)]
    return EpisodeReport(f"Episode {episode.id}: {episode.status}, {reward}", samples)


def show_episode(report: EpisodeReport) -> None:
    """A bar marks the trained lines, so that they stand out without colour too."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(printable(report.title), style="bold")
    for heading, stretches in report.samples:
        console.print(f"\n{heading}", style="bold")
        for stretch in stretches:
            console.print(f"\n  {printable(stretch.label)}", style="bold" if stretch.tokens else "dim")
            parts = [(token.text or "", COLOURS.get(token.part, "")) for token in stretch.tokens]
            text = Text.assemble(
                *((printable(words, "\n"), style) for words, style in parts or [(stretch.text, "dim")])
            )
            for line in text.split("\n"):
                console.print(Text("  ┃ " if stretch.tokens else "    ") + line)


def _heading(sample: Sample) -> str:
    heading = f"Sample {sample.number}: {len(sample):,} tokens, {sample.trained_tokens():,} trained"
    return f"{heading}; {sample.branch.reason} at message {sample.branch.message}" if sample.branch else heading


def _stretches(sample: Sample, pieces: dict[int, bytes]) -> Iterator[Stretch]:
    ids = list(sample.input_ids())

    def given(label: str, start: int, end: int) -> Stretch:
        text = b"".join(pieces[token] for token in ids[start:end]).decode(errors="backslashreplace")
        return Stretch(f"{label}, tokens {start:,} to {end:,}", text)

    position = 0
    for number, (turn, stored) in enumerate(zip(sample.turns(), sample.path(), strict=True), 1):
        start, end = turn["tokens"]
        if position < start:
            yield given("given", position, start)
        position = end
        if start < end and number <= sample.shared:
            yield given(f"turn {number}, trained in an earlier sample", start, end)
            continue
        facts = [f"turn {number}, trained, tokens {start:,} to {end:,}", turn["finish_reason"]]
        facts += [f"weights {each['version']}" for each in turn["weight_versions"]]
        facts += [f"warning {each['code']}" for each in turn["warnings"]]
        yield Stretch(", ".join(facts), tokens=_tokens(stored.tokens, turn, pieces))


def _tokens(sampled: Tokens, turn: dict[str, Any], pieces: dict[int, bytes]) -> tuple[Token, ...]:
    """A character of several tokens is shown with the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    parts = {position: span["kind"] for span in turn["spans"] or () for position in range(*span["tokens"])}
    positions = range(*turn["tokens"])
    tokens = []
    for position, token, logprob in zip(positions, sampled.ids.tolist(), sampled.logprobs.tolist(), strict=True):
        text = decoder.decode(pieces[token], final=position == positions[-1])
        tokens.append(Token(token, text, logprob, parts.get(position, "unknown")))
    return tuple(tokens)
