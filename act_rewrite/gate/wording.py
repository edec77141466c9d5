"""Names and figures as the gate's messages give them."""

import re
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from act_rewrite.result import OutputDrift


def naming(outputs: Sequence[OutputDrift]) -> str:
    """Every one of them. More than three names that differ only in a number are given as one pattern."""
    alike: dict[str, list[str]] = {}
    for each in outputs:
        alike.setdefault(re.sub(r"\d+", "*", each.name), []).append(each.name)
    groups = ([pattern] if len(names) > 3 else names for pattern, names in alike.items())
    return ", ".join(f"'{name}'" for group in groups for name in group)


def rounded_up(value: float, digits: int = 2) -> str:
    return _rounded(value, digits, ROUND_CEILING)


def rounded_down(value: float, digits: int) -> str:
    return _rounded(value, digits, ROUND_FLOOR)


def _rounded(value: float, digits: int, direction: str) -> str:
    return f"{float(Context(digits, direction).create_decimal(repr(value))):.15g}"
