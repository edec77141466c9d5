"""Names and figures as the gate's messages give them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from act_rewrite.result import Check, OutputDrift

ANY_OUTPUT = "any output"


@dataclass(frozen=True)
class Figure:
    field: str
    label: str
    is_ceiling: bool

    def allows(self, value: float, limit: float) -> bool:
        return value <= limit if self.is_ceiling else value >= limit

    def spell(self, value: float) -> str:
        return f"{self.label} of {value:.{3 if self.is_ceiling else 7}g}"

    def against(self, limit: float) -> str:
        return f"{'over' if self.is_ceiling else 'under'} the limit of {limit:.10g}"

    def passing(self, value: float) -> str:
        if self.is_ceiling:
            return rounded_up(value)
        return rounded_down(value, 2 + int(-math.log10(1 - value)))  # a digit for each leading 9

    def advice(self, option: str, key: str | None, value: float) -> str:
        """`key` is the name or the glob under which the limit was given."""
        prefix = f"{key}=" if key else ""
        return f" --{option} {prefix}{self.passing(value)} would pass." if math.isfinite(value) else ""

    def unmeasured(self, option: str, key: str | None, advice: str = "") -> Check:
        lacks = f"'{key}' has no" if key else "no output has a"
        message = f"--{option} cannot be checked: {lacks} {self.label}. {advice}"
        return Check(option, f"{self.label} of {key or ANY_OUTPUT}", "inconclusive", message.rstrip())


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
