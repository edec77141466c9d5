"""How far one formula is from another, and where it overflows."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from act_rewrite.expr.evaluate import Array, evaluate
from act_rewrite.expr.tree import Expr

# Fine steps where activations bend, then tails that stay clear of float64's own overflow in Exp.
_TAIL = np.geomspace(8, 600, 400)[1:]
GRID: Array = np.concatenate([-_TAIL[::-1], np.arange(-4000, 4001) / 500, _TAIL])

# Formulas that are closer than float32 can show are the same function.
_ROUNDING = 1e-7


class Gap(NamedTuple):
    size: float
    at: float


@lru_cache(maxsize=1024)
def gap(a: Expr, b: Expr) -> Gap:
    """The largest absolute difference in float64, which is exactly 0 for two spellings of one function."""
    return Gap(0, 0) if a is b else _largest(_difference(a, b, GRID), _ROUNDING)


def derivative_gap(a: Expr, b: Expr) -> Gap:
    """The largest absolute difference in slope, taken just beside each grid point to step over corners."""
    if not gap(a, b).size:
        return Gap(0, 0)
    step = 1e-6
    return _largest((_difference(a, b, GRID + 2 * step) - _difference(a, b, GRID + step)) / step, 0)


@lru_cache(maxsize=1024)
def float16_overflow(formula: Expr, function: Expr) -> float | None:
    """The float16 nearest to zero where `function` is finite and `formula`, rounded op by op, is not."""
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = every[np.isfinite(every)].astype(np.float64)
    representable = np.abs(evaluate(function, x)) <= np.finfo(np.float16).max
    lost = x[representable & ~np.isfinite(evaluate(formula, x, np.float16))]
    return float(lost[np.abs(lost).argmin()]) if lost.size else None


def _difference(a: Expr, b: Expr, x: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return evaluate(a, x) - evaluate(b, x)


def _largest(difference: Array, floor: float) -> Gap:
    sizes = np.where(np.isfinite(difference), np.abs(difference), 0)
    index = np.flatnonzero(sizes >= sizes.max() * (1 - 1e-9))[-1]  # of a mirrored pair, the positive one
    return Gap(float(sizes[index]), float(GRID[index])) if sizes[index] > floor else Gap(0, 0)
