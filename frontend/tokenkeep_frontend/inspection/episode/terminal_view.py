"""An episode in the terminal.

Each line of a user's or a model's text begins with a sign of ours, so that it cannot pass for a heading. The signs
also tell trained text from given text where there is no colour.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.text import Text

from ...terminal import printable
from ..text_view import COLOURS, plain_console
from ..words import in_columns
from .differences import Difference
from .diffs import Line
from .passages import Passage, Run
from .report import EpisodeReport, SampleReport, TurnReport

_GIVEN, _TRAINED = "  │ ", "  ┃ "
_SIDES = {"stored": "red", "sent": "green", None: "dim"}
_PIECES = {"same": "", "changed": "reverse", "cut": "dim"}


def show_episode(report: EpisodeReport) -> None:
    _print(_episode(report))


def show_turn(report: TurnReport) -> None:
    """Prints one turn with nothing folded."""
    turn = report.turn
    lines = [_line(f"{turn.name.capitalize()}: {report.facts}", "bold"), *_notes(report)]
    if report.cause:
        lines += _difference(report.cause)
    lines += _runs([Run(turn.given)], _GIVEN)
    lines += _runs([*report.reply.head, *report.reply.folded, *report.reply.tail], _TRAINED)
    _print(lines)


def _print(lines: Iterable[Text]) -> None:
    console = plain_console()
    for line in lines:
        console.print(line)


def _line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)


def _episode(report: EpisodeReport) -> Iterator[Text]:
    yield _line(f"Episode {report.id}: {report.facts}", "bold")
    if report.samples:
        yield from (_line(), *_tree(report.tree))
    if report.errors:
        yield from (_line(), _line("Errors", "bold"))
    for error in report.errors:
        place = f"After {error.after.name}" if error.after else "Before any turn"
        yield _line(f"  {place}: {error.text}", "red")
    for each in report.samples:
        if each.cause:
            yield from (_line(), _line(f"Why sample {each.sample.number} branched: {each.branch}", "bold"))
            yield from _difference(each.cause)
    for each in report.samples:
        yield from _sample(each)


def _tree(samples: list[SampleReport]) -> Iterator[Text]:
    rows = [["sample", "role", "turns", "tokens", "trained", "branch", "warnings"]]
    for each in samples:
        sizes = [f"{size:,}" for size in each.sizes]
        problems = ", ".join(each.problems)
        rows.append([f"{each.indent}{each.sample.number}", printable(each.role), *sizes, each.branch, problems])
    for index, text in enumerate(in_columns(rows, "<<>>><<")):
        yield _line(text, "" if index else "dim")


def _sample(report: SampleReport) -> Iterator[Text]:
    yield from (_line(), _line(f"Sample {report.sample.number}, {report.role}", "bold"))
    shared = report.turns[0].turn.parent
    if shared:
        yield _line(f"  It goes on from {shared.name}.")
    for each in report.turns:
        number = each.turn.number
        yield from (_line(), _line(f"  Turn {number}: {each.facts}", "bold"), *_notes(each))
        yield from (*_passage(each.prompt, _GIVEN, number), *_passage(each.reply, _TRAINED, number))


def _notes(report: TurnReport) -> Iterator[Text]:
    yield from (_line(f"  Warning {warning}", "yellow") for warning in report.warnings)
    if report.rewrite:
        yield from _difference(report.rewrite)


def _difference(difference: Difference) -> Iterator[Text]:
    yield _line(f"  {difference.summary}")
    yield _line(f"  Stored (-) is {difference.stored.name}, and new (+) is {difference.sent.name}.", "dim")
    yield from map(_diff_line, difference.lines)
    if difference.is_cut:
        yield _line(f"  --turn {difference.sent.number} shows the whole difference.", "dim")


def _diff_line(line: Line) -> Text:
    pieces = [(printable(piece.text), _PIECES[piece.kind]) for piece in line.pieces]
    return Text.assemble(f"  {line.sign} ", *pieces, style=_SIDES[line.side])


def _passage(passage: Passage, sign: str, turn: int) -> Iterator[Text]:
    yield from _runs(passage.head, sign)
    if passage.folded:
        yield _line(f"  ⋯ {passage.left_out}; --turn {turn} shows them", "cyan")
    yield from _runs(passage.tail, sign)


def _runs(runs: list[Run], sign: str) -> Iterator[Text]:
    for is_note, neighbours in groupby(runs, key=lambda run: run.repeats is not None):
        if is_note:
            yield from (_line(f"  ⋯ {run.text} turn {run.repeats}", "cyan") for run in neighbours)
            continue
        text = Text()
        for part, same in groupby(neighbours, key=lambda run: run.part):
            text.append(printable("".join(run.text for run in same), keep="\n"), COLOURS.get(part, "dim"))
        yield from (Text(sign) + line for line in text.split("\n"))
