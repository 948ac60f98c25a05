"""The headline figures as one picture."""

from pathlib import Path
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import real_engine
from .prompts import rows as prompts
from .report import number
from .results import Results
from .streams import peers

_OURS, _PEER, _FLOOR = "#1f6fb2", "#e08a1e", "#8c8c8c"


def plot(results: Results, path: Path) -> None:
    """Draws the parts that were run, if any were."""

    def bars(table: str, column: str) -> dict[str, list[float]]:
        return {name: cells.get(column, []) for name, cells in results.tables.get(table, {}).items()}

    def row(table: str, title: str) -> dict[str, list[float]]:
        return results.tables.get(table, {}).get(title, {})

    token, light, heavy = "µs of CPU", peers.LIGHT.cpu_table, peers.HEAVY.cpu_table
    panels = [
        ("One more turn at 100,000 tokens", "ms of CPU", row(prompts.CPU, prompts.CHAT.title)),
        ("A first request with 100 calls", "ms of CPU", row(prompts.CPU, prompts.HISTORY.title)),
        ("A token of text, sent at once", token, row(light, peers.CHAT_TEXT.title)),
        ("A token of text, under load", token, row(heavy, peers.CHAT_TEXT.title)),
        ("A token inside a call, sent at once", token, row(light, peers.CHAT_CALL.title)),
        ("A token inside a call, under load", token, row(heavy, peers.CHAT_CALL.title)),
        ("A token on the real SGLang", token, bars(real_engine.TABLE, real_engine.TOTAL)),
        ("A short request", "ms of CPU", row(prompts.CPU, prompts.SHORT.title)),
    ]
    if not (panels := [panel for panel in panels if any(panel[2].values())]):
        path.unlink(missing_ok=True)  # an earlier run's
        return
    rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(12, 2.3 * rows + 0.3), layout="constrained")
    figure.supxlabel("Shorter is better. Bars are medians, and lines span the repeats.", fontsize=9, color="#555555")
    for index, (title, unit, cells) in enumerate(panels, 1):
        _draw(figure.add_subplot(rows, 2, index), title, unit, {name: each for name, each in cells.items() if each})
    figure.savefig(path, dpi=130)


def _draw(axes: Axes, title: str, unit: str, bars: dict[str, list[float]]) -> None:
    for place, (name, values) in enumerate(bars.items()):
        colour = _OURS if "tokenkeep" in name else _FLOOR if name == peers.FLOOR else _PEER
        axes.barh(place, median(values), height=0.65, color=colour)
        axes.hlines(place, min(values), max(values), color="black", linewidth=1)
        axes.annotate(number(median(values)), (max(values), place), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(bars)), list(bars))
    axes.invert_yaxis()
    axes.set_xlim(0, max(map(max, bars.values())) * 1.15)
    axes.set_xlabel(unit)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
