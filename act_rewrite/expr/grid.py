"""The values that a quantised tensor can take, and an expression with each of its edges on such a grid."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from act_rewrite.expr.evaluate import Array, evaluate
from act_rewrite.expr.tree import Expr, call, nodes, substitute

_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_POINTS_WHILE_SEARCHING = 512
_NARROWER = 0.7
_MOST_NARROWINGS = 16


@dataclass(frozen=True)
class Grid:
    scale: float
    zero: int
    dtype: str
    domain: str = ""
    """That of the ops which quantise to it."""

    @property
    def low(self) -> float:
        return (int(np.iinfo(self.dtype).min) - self.zero) * self.scale

    @property
    def high(self) -> float:
        return (int(np.iinfo(self.dtype).max) - self.zero) * self.scale

    @property
    def is_symmetric(self) -> bool:
        return self.zero == 0 and self.low < 0

    def values(self) -> Array:
        limits = np.iinfo(self.dtype)
        return (np.arange(limits.min, limits.max + 1, dtype=np.float64) - self.zero) * self.scale

    def rounded(self, x: Array) -> Array:
        return np.clip(np.rint(x / self.scale) * self.scale, self.low, self.high)

    def spanning(self, low: float, high: float) -> Self:
        """A grid of this kind for that range, which holds 0 exactly."""
        limits, low, high = np.iinfo(self.dtype), min(low, 0), max(high, 0)
        if self.is_symmetric:
            return replace(self, scale=_float32(max(high, -low) / limits.max))
        scale = _float32((high - low) / (limits.max - limits.min))
        return replace(self, scale=scale, zero=min(limits.min + round(-low / scale), limits.max))

    def holding(self, number: float) -> Self:
        """A grid of this kind on which that number is one step from zero, and so is exact."""
        return replace(
            self, scale=_float32(abs(number)), zero=1 if number < 0 and self.dtype.startswith("u") else 0
        )


class NotFinite(Exception):
    """An inner value is infinite or NaN for some input, so no grid holds it."""


@lru_cache(maxsize=1024)
def on_grids(expr: Expr, before: Grid, after: Grid) -> Expr:
    """`expr`, for inputs on `before` and a result that is rounded to `after`, with no float edge.

    Each edge gets the range that it takes on all inputs. That is then narrowed for as long as the
    result gains by it, as it does before an op that saturates.
    """
    x = before.values()
    kind = before if before.is_symmetric <= after.is_symmetric else after
    edges = [each for each in nodes(expr)[:-1] if each.args and each.op not in _COMPARISONS]
    ranges = {each: _range_of(evaluate(each, x)) for each in edges}
    x = x[:: max(1, len(x) // _POINTS_WHILE_SEARCHING)]
    wanted = np.clip(evaluate(expr, x), after.low, after.high)

    def built(ranges: dict[Expr, tuple[float, float]]) -> Expr:
        grids = {each: kind.spanning(*ends) for each, ends in ranges.items()}
        result = expr
        for each in reversed(nodes(expr)):
            if grid := kind.holding(each.value) if each.is_constant else grids.get(each):
                result = substitute(result, each, call("Rounded", each, grid=grid))
        return result

    def error(ranges: dict[Expr, tuple[float, float]]) -> float:
        return float(np.square(np.clip(evaluate(built(ranges), x), after.low, after.high) - wanted).sum())

    for edge in reversed(edges):
        low, high = ranges[edge]
        reaches = max(-low, high) * _NARROWER ** np.arange(_MOST_NARROWINGS)
        ranges = min(({**ranges, edge: (max(low, -each), min(high, each))} for each in reaches), key=error)
    return built(ranges)


def _range_of(values: Array) -> tuple[float, float]:
    if not np.all(np.abs(values) < np.finfo(np.float32).max):
        raise NotFinite
    return float(values.min()), float(values.max())


def _float32(scale: float) -> float:
    return float(np.float32(scale)) or 1.0
