"""Collect a measurement's figures round by round, and format their medians as Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

T = TypeVar("T")

RATIO = "{:.2f}x"


@dataclass
class Cell:
    style: str  # a format string for the median
    figures: list[float] = field(default_factory=list)  # one for each round


@dataclass
class Table:
    """Cells by row and by column, both in the order in which they first got a figure."""

    title: str
    rows: dict[str, dict[str, Cell]] = field(default_factory=dict)

    def add(self, row: str, column: str, figure: float, style: str) -> None:
        self.rows.setdefault(row, {}).setdefault(column, Cell(style)).figures.append(figure)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for cells in self.rows.values() for column in cells))
        lines = [[self.title, *columns], ["---", *["---:"] * len(columns)]]
        for row, cells in self.rows.items():
            texts = {column: cell.style.format(median(cell.figures)) for column, cell in cells.items()}
            lines.append([row, *(texts.get(column, "") for column in columns)])
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def in_turn(contenders: Iterable[T], round_number: int) -> list[T]:
    """Return a round's order. It alternates, so that a drift in the machine's speed favours nobody."""
    return list(contenders)[:: -1 if round_number % 2 else 1]
