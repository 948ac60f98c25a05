"""What a run has measured."""

from statistics import median

from msgspec import Struct


class Results(Struct):
    tables: dict[str, dict[str, dict[str, list[float]]]] = {}
    """Every repeat's value, by table, row and column."""
    notes: dict[str, list[str]] = {}
    """By table."""

    def add(self, table: str, row: str, column: str, *values: float) -> None:
        self.tables.setdefault(table, {}).setdefault(row, {}).setdefault(column, []).extend(values)

    def note(self, table: str, text: str) -> None:
        if text not in (notes := self.notes.setdefault(table, [])):
            notes.append(text)

    def merge(self, other: "Results") -> None:
        for table, rows in other.tables.items():
            for row, cells in rows.items():
                for column, values in cells.items():
                    self.add(table, row, column, *values)
        for table, notes in other.notes.items():
            for text in notes:
                self.note(table, text)

    def values(self, table: str, row: str, column: str) -> list[float]:
        return self.tables.get(table, {}).get(row, {}).get(column, [])

    def median(self, table: str, row: str, column: str) -> float | None:
        values = self.values(table, row, column)
        return median(values) if values else None
