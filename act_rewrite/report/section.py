"""One titled part of a report."""

from collections.abc import Sequence
from dataclasses import dataclass

FEW_ROWS, MOST_ROWS = 6, 12


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    most_rows: int = MOST_ROWS
    """In a report that is to fit one screen."""
