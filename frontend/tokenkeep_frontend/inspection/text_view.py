"""A report in the terminal. The model's text is never read as markup or as escapes."""

from textwrap import indent

from rich.console import Console
from rich.text import Text

from ..terminal import printable
from .findings import Finding
from .report import ChoiceReport, PromptReport, ReplyReport, Token
from .words import plural

COLOURS = {"content": "green", "reasoning": "blue", "tool_call": "magenta", "markup": "dim", "stop": "red"}
_MOST_IDS = 200


def plain_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def show(report: ReplyReport) -> None:
    console = plain_console()
    console.print(printable(title(report)), style="bold")
    console.print("\nFields that came", style="bold")
    for name, count in report.fields.items():
        console.print(f"  {printable(name)}" + (f"  ×{count}" if report.streamed else ""))
    for choice in report.choices:
        if prompt := prompt_before(choice, report):
            console.print(f"\n{prompt_heading(prompt, report)}", style="bold")
            if text := prompt_text(prompt):
                console.print(indent(printable(text, "\n"), "  ").rstrip("\n"), style="dim")
            _show_tokens(console, prompt.echo)
        console.print(f"\n{printable(heading(choice, report))}", style="bold")
        for label, text in summary(choice):
            console.print(f"  {label:<10} {printable(text)}")
        _show_tokens(console, choice.tokens)
    console.print("\nFindings" if report.findings else "\nNo findings.", style="bold")
    for finding in report.findings:
        console.print(f"  {finding.code}{place(finding, report)}: {printable(finding.message)}", style="red")


def title(report: ReplyReport) -> str:
    if report.sample_id is not None:
        row = f"sample {report.sample_id}" if report.sample_id else "a row"
        return f"{report.source} ({row}, {report.role})" if report.role else f"{report.source} ({row})"
    return f"{report.source} ({'a stream' if report.streamed else 'one reply'})"


def heading(choice: ChoiceReport, report: ReplyReport) -> str:
    name = _name(choice.index, report).capitalize()
    facts = [plural(len(choice.tokens), "token")] if choice.tokens else []
    if choice.finish_reason or report.sample_id is None:  # a row may have a reason for its last turn only
        facts.append(f"finish_reason {choice.finish_reason}")
    return f"{name}: {', '.join(facts)}"


def place(finding: Finding, report: ReplyReport) -> str:
    return f" ({_name(finding.choice, report)})" if len(report.choices) > 1 and finding.choice is not None else ""


def prompt_before(choice: ChoiceReport, report: ReplyReport) -> PromptReport | None:
    return next((prompt for prompt in report.prompts if prompt.choices[0] == choice.index), None)


def prompt_heading(prompt: PromptReport, report: ReplyReport) -> str:
    name = "Given" if report.sample_id is not None and prompt.choices[0] else "Prompt"
    advice = "" if prompt.text or prompt.echo else ", as IDs (for their text, inspect a file with --model)"
    return f"{name}: {plural(len(prompt.ids or prompt.echo), 'token')}{advice}"


def prompt_text(prompt: PromptReport) -> str:
    if prompt.text or prompt.echo:
        return prompt.text or ""
    ids = list(map(str, prompt.ids))
    return " ".join(ids if len(ids) <= _MOST_IDS else [*ids[: _MOST_IDS // 2], "…", *ids[-_MOST_IDS // 2 :]])


def summary(choice: ChoiceReport) -> list[tuple[str, str]]:
    lines = [(label, text) for label, text in (("reasoning", choice.reasoning), ("content", choice.content)) if text]
    lines += (("tool call", f"{call['name']} {call['arguments']}") for call in choice.tool_calls)
    lines += (("warning", f"{warning.get('code')}: {warning.get('message')}") for warning in choice.warnings)
    if choice.logprobs_after_finish:
        lines.append(("note", f"{choice.logprobs_after_finish} logprobs came after the finish, and are counted"))
    return lines


def cells(token: Token) -> tuple[str, str, str, str]:
    """ID, logprob, text and mark."""
    cut = "" if token.cut is None else f"cut at byte {token.cut}"
    return (
        "-" if token.id is None else str(token.id),
        _number(token.logprob),
        "-" if token.text is None else f'"{printable(token.text)}"',
        "EOS" if token.eos else cut,
    )


def alternatives(token: Token) -> list[str]:
    """Each by its text, or else by its ID, with its logprob."""
    names = [f"[{other.id}]" if other.text is None else f'"{printable(other.text)}"' for other in token.alternatives]
    return [f"{name} {_number(other.logprob)}" for name, other in zip(names, token.alternatives, strict=True)]


def _name(index: int, report: ReplyReport) -> str:
    return f"choice {index}" if report.sample_id is None else f"turn {index + 1}"


def _number(logprob: float | None) -> str:
    return "-" if logprob is None else f"{logprob:.4f}"


def _show_tokens(console: Console, tokens: list[Token]) -> None:
    if tokens:
        console.print(f"\n  {'#':>6} {'ID':>7} {'logprob':>10}  {'part':<10} text", style="bold")
        console.print(Text("\n").join(_row(position, token) for position, token in enumerate(tokens)))


def _row(position: int, token: Token) -> Text:
    token_id, logprob, text, mark = cells(token)
    scores = f"  {position:>6} {token_id:>7} {logprob:>10}  "
    shown = f"{token.part:<10} {text}", COLOURS.get(token.part, "")
    row = Text.assemble(scores, shown, (mark and f"  <- {mark}", "bold"))
    if token.alternatives:
        row.append(f"\n{'top':>20}  {'  '.join(alternatives(token))}", "dim")
    return row
