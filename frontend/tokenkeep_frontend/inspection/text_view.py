"""A report in the terminal. The model's text is never read as markup or as escapes."""

from rich.console import Console
from rich.text import Text

from ..terminal import printable
from .report import ChoiceReport, Report, Token

_COLOURS = {"content": "green", "reasoning": "blue", "tool_call": "magenta", "markup": "dim", "stop": "red"}


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(printable(report.source), "(a stream)" if report.streamed else "(one reply)", style="bold")
    console.print("\nFields that came", style="bold")
    for name, count in report.fields.items():
        console.print(f"  {printable(name)}" + (f"  ×{count}" if report.streamed else ""))
    for choice in report.choices:
        console.print(f"\nChoice {choice.index}: finish_reason {printable(str(choice.finish_reason))}", style="bold")
        for label, text in summary(choice):
            console.print(f"  {label:<10} {printable(text)}")
        if choice.tokens:
            console.print(f"\n  {'#':>6} {'ID':>7} {'logprob':>10}  {'part':<10} text", style="bold")
            console.print(Text("\n").join(_row(position, token) for position, token in enumerate(choice.tokens)))
    console.print("\nFindings" if report.findings else "\nNo findings.", style="bold")
    for finding in report.findings:
        where = f" (choice {finding.choice})" if len(report.choices) > 1 and finding.choice is not None else ""
        console.print(f"  {finding.code}{where}: {printable(finding.message)}", style="red")


def summary(choice: ChoiceReport) -> list[tuple[str, str]]:
    lines = [(label, text) for label, text in (("reasoning", choice.reasoning), ("content", choice.content)) if text]
    lines += (("tool call", f"{call['name']} {call['arguments']}") for call in choice.tool_calls)
    lines += (("warning", f"{warning.get('code')}: {warning.get('message')}") for warning in choice.warnings)
    if choice.logprobs_after_finish:
        lines.append(("note", f"{choice.logprobs_after_finish} logprobs came after the finish, and are counted"))
    return lines


def cells(token: Token) -> tuple[str, str, str, str]:
    """ID, logprob, text and mark."""
    return (
        "-" if token.id is None else str(token.id),
        "-" if token.logprob is None else f"{token.logprob:.4f}",
        "-" if token.text is None else f'"{printable(token.text)}"',
        "EOS" if token.eos else "" if token.cut is None else f"cut at byte {token.cut}",
    )


def _row(position: int, token: Token) -> Text:
    token_id, logprob, text, mark = cells(token)
    scores = f"  {position:>6} {token_id:>7} {logprob:>10}  "
    return Text.assemble(
        scores, (f"{token.part:<10} {text}", _COLOURS.get(token.part, "")), (mark and f"  <- {mark}", "bold")
    )
