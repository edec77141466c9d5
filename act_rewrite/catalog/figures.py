"""How far one formula is from another, and where a float type cannot hold it."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from act_rewrite.expr.evaluate import Array, evaluate
from act_rewrite.expr.tree import Expr

# Fine steps where activations bend, then tails that stay clear of float64's own overflow in Exp.
_TAIL = np.geomspace(8, 600, 400)[1:]
GRID: Array = np.concatenate([-_TAIL[::-1], np.arange(-4000, 4001) / 500, _TAIL])

# A site's parameters can move the bend anywhere.
_SCALES = np.geomspace(1e-12, 1e12, 961)
_EVERYWHERE: Array = np.sort(np.concatenate([GRID, _SCALES, -_SCALES]))
_FAR: Array = np.array([-3e4, -1e3, -50, 50, 1e3, 3e4])
_NOT_FINITE: Array = np.array([np.nan, np.inf, -np.inf])

# Formulas that are closer than float32 can show are the same function.
_ROUNDING = 1e-7


class Gap(NamedTuple):
    size: float
    at: float


class Departure(NamedTuple):
    at: float
    expected: float
    actual: float

    def __str__(self) -> str:
        return f"gives {self.actual:.4g} in place of {self.expected:.4g} at x = {self.at:.4g}".replace(
            "nan", "NaN"
        )


@lru_cache(maxsize=1024)
def gap(a: Expr, b: Expr) -> Gap:
    """The largest absolute difference in float64, which is exactly 0 for two spellings of one function."""
    if a is b:
        return Gap(0, 0)
    difference = _difference(a, b, _EVERYWHERE)
    is_rounding = np.abs(difference) <= _ROUNDING * _scale(_EVERYWHERE, evaluate(a, _EVERYWHERE))
    return _largest(np.where(is_rounding, 0, difference), _EVERYWHERE)


def derivative_gap(a: Expr, b: Expr) -> Gap:
    """The largest absolute difference in slope, taken just beside each grid point to step over corners."""
    if not gap(a, b).size:
        return Gap(0, 0)
    step = 1e-6
    return _largest((_difference(a, b, GRID + 2 * step) - _difference(a, b, GRID + step)) / step, GRID)


@lru_cache(maxsize=1024)
def float16_overflow(formula: Expr, function: Expr) -> float | None:
    """The float16 nearest to zero where `function` is finite and `formula`, rounded op by op, is not."""
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = every[np.isfinite(every)].astype(np.float64)
    representable = np.abs(evaluate(function, x)) <= np.finfo(np.float16).max
    lost = x[representable & ~np.isfinite(evaluate(formula, x, np.float16))]
    return float(lost[np.abs(lost).argmin()]) if lost.size else None


@lru_cache(maxsize=1024)
def lost_in(precision: np.dtype[Any], formula: Expr, function: Expr) -> Departure | None:
    """Where `formula`, rounded op by op, is further from `function` than rounding its result would explain.

    A bound is held to its own size, however small, since a guard such as 1e-9 is there to keep a Log finite.
    Overflow at large x is the business of `float16_overflow`.
    """
    x = np.unique(_rounded(_EVERYWHERE, precision))
    x = x[np.isfinite(x)]
    expected, actual = _rounded(evaluate(function, x), precision), evaluate(formula, x, precision)
    is_bound = (expected != 0) & _is_level(function, x)
    scale = np.where(is_bound, np.abs(expected), _scale(x, expected))
    with np.errstate(invalid="ignore"):
        is_lost = np.abs(actual - expected) > max(8 * _epsilon(precision), 2e-5) * scale
    is_lost = np.isfinite(expected) & np.where(np.isfinite(actual), is_lost, np.abs(x) < 1e-3)
    if not is_lost.any():
        return None
    index = np.flatnonzero(is_lost)[np.abs(np.abs(x[is_lost]) - 1).argmin()]
    return Departure(float(x[index]), float(expected[index]), float(actual[index]))


@lru_cache(maxsize=1024)
def keeps_bounds(spelling: Expr, function: Expr, precision: np.dtype[Any]) -> bool:
    """Whether a spelling that is close to `function` levels off where that does. A bound near 0 is not 0.

    Other bounds may be off by a typed constant, as in 0.16667 * 6, unless the last op states them outright.
    """
    x = _rounded(_FAR, precision)
    expected, actual = evaluate(function, x), evaluate(spelling, x, precision)
    is_stated = spelling.op in ("Clip", "Min", "Max")
    matters = _is_level(function, x) & np.isfinite(actual) & (is_stated | (expected == 0))
    return bool(np.allclose(actual[matters], expected[matters], rtol=2 * _epsilon(precision), atol=0))


@lru_cache(maxsize=1024)
def lost_at_nonfinite(formula: Expr, spelling: Expr) -> Departure | None:
    """A NaN or an infinity that `spelling` turns into a number, and `formula` into something else."""
    pairs = zip(_NOT_FINITE, evaluate(spelling, _NOT_FINITE), evaluate(formula, _NOT_FINITE), strict=True)
    return next(
        (Departure(x, old, new) for x, old, new in pairs if np.isfinite(old) and not np.isfinite(new)), None
    )


def _scale(x: Array, y: Array) -> Array:
    """The size against which an error counts as rounding."""
    return np.maximum(np.maximum(np.abs(x), np.abs(y)), 1)


def _is_level(function: Expr, x: Array) -> NDArray[np.bool_]:
    return np.asarray((x != 0) & (evaluate(function, x) == evaluate(function, 2 * x)))


def _epsilon(precision: np.dtype[Any]) -> float:
    one = np.ones((), precision)
    return float(np.nextafter(one, one + one)) - 1


def _rounded(values: Array, precision: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(precision).astype(np.float64)


def _difference(a: Expr, b: Expr, x: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return evaluate(a, x) - evaluate(b, x)


def _largest(difference: Array, x: Array) -> Gap:
    sizes = np.where(np.isfinite(difference), np.abs(difference), 0)
    index = np.flatnonzero(sizes >= sizes.max() * (1 - 1e-9))[-1]  # of a mirrored pair, the positive one
    return Gap(float(sizes[index]), float(x[index])) if sizes[index] else Gap(0, 0)
