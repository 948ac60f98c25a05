"""A run as Markdown."""

from ..report import table
from .kinds import Kind, Outcome
from .tally import Event, Tally
from .verdict import Moment


def as_markdown(kinds: list[Kind], events: list[Event], tally: Tally, levels: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in (_outcomes(kinds, tally), _events(events, tally), levels))


def _outcomes(kinds: list[Kind], tally: Tally) -> list[str]:
    rows = []
    for name in dict.fromkeys(kind.name for kind in kinds):
        counts = (tally.outcomes[name, outcome] for outcome in Outcome)
        rows.append([name, *(f"{count:,}" if count else "" for count in counts)])
    return table(["The request", *(outcome.value for outcome in Outcome)], rows)


def _events(events: list[Event], tally: Tally) -> list[str]:
    rows = [[event.value, f"{tally.events[event]:,}"] for event in events]
    rows += [[f"Errors with the code `{code}`", f"{count:,}"] for code, count in sorted(tally.errors.items())]
    return table(["What happened", "Count"], rows)


def worker_levels(moments: list[Moment]) -> list[str]:
    header = ["Moment", "Requests", "Surviving worker: MB", "Files", "CPU seconds"]
    header += ["Other worker: MB", "Files", "Supervisor: MB", "Files"]
    rows = []
    for moment in moments:
        survivor, victim, supervisor = moment.survivor, moment.victim, moment.supervisor
        numbers = [moment.requests, survivor.megabytes, survivor.files, survivor.cpu_seconds]
        numbers += [victim.megabytes, victim.files, supervisor.megabytes, supervisor.files]
        rows.append([moment.name, *(f"{number:,.0f}" for number in numbers)])
    return table(header, rows)
