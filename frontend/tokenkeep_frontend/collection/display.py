"""What a run shows in the terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tokenkeep import Vocabulary

from ..terminal import printable
from .dataset import Dataset
from .progress import pace, progress, rate_and_time_left


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._datasets: list[Dataset] = []
        self._last_row_at: dict[str, float] = {}

    def say(self, line: str) -> None:
        self._console.print(printable(line))

    def note_row(self, dataset: Dataset, row: dict[str, Any], vocabulary: Vocabulary) -> None:
        if not self._last_row_at:
            self._show_first(row, vocabulary)
        self._last_row_at[dataset.name] = time.time()

    def log_progress(self) -> None:
        """Print the progress if there is no terminal. A terminal shows it all the time."""
        if not self._console.is_terminal:
            self._console.print(self._progress())

    @contextmanager
    def showing_progress(self, datasets: list[Dataset]) -> Iterator[None]:
        self._datasets = datasets
        live = Live(console=self._console, get_renderable=self._progress, refresh_per_second=2, transient=True)
        try:
            with live if self._console.is_terminal else nullcontext():
                yield
        finally:
            self._console.print(self._progress())

    def _progress(self) -> Text:
        lines = []
        for each in self._datasets:
            counts, state = (each.rows, each.refused, each.tokens), each.state
            rate, left = rate_and_time_left(state, *counts, self._last_row_at.get(each.name, 0))
            lines.append(f"{printable(each.name)}: {progress(state.samples, state.cap, *counts)}, {pace(rate, left)}")
        return Text("\n".join(lines), no_wrap=False, overflow="fold")

    def _show_first(self, row: dict[str, Any], vocabulary: Vocabulary) -> None:
        ids, mask = row["input_ids"], row["loss_mask"]
        start = mask.index(1) if 1 in mask else len(ids)
        rest = "output" if len(ids) - start == row["completion_tokens"] else "the turns from there on"
        parts = {
            f"prompt, {start} tokens": vocabulary.join(ids[:start]).decode(errors="replace"),
            f"{rest}, {len(ids) - start} tokens": vocabulary.join(ids[start:]).decode(errors="replace"),
            "reasoning": row["reasoning"],
            "content": row["content"],
            "tool calls": row["tool_calls"],
        }
        self.say(f"First sample: {row['sample_id']}")
        for title, text in parts.items():
            shown = text if len(text) <= 1200 else f"{text[:600]} [...] {text[-600:]}"
            self._console.print(f"--- {title}", style="bold")
            self._console.print(printable(shown or "(empty)", keep="\n"))
