"""Find the values that only stand for "not this one", such as -1e4 or the lowest float.

In a norm they would outweigh all the rest, and so hide any change.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

_Chunk = NDArray[np.float64]

# No real value lies beyond these.
_ALWAYS_BELOW, _ALWAYS_ABOVE = -9e3, 9e8
# A smaller one is a mask if it is repeated, and the other values of its tensor are far smaller.
_LEAST_FILL = 100
_FAR = 20
# A mask that was added to a value leaves it within this share of the mask.
_SPREAD = 0.02
_LEAST_ADDED = 1e3


class MaskFinder:
    """For one tensor of the reference, whose chunks `read` gives each time that it is called."""

    def __init__(self, read: Callable[[], Iterator[_Chunk]]) -> None:
        self._read = read

    def among(self, a: _Chunk, b: _Chunk) -> NDArray[np.bool_] | None:
        """Where both chunks hold a mask, or None if there is nothing large enough to be one."""
        if max(-a.min(), a.max()) < _LEAST_FILL:
            return None
        is_mask = (a == b) & _is_beyond_doubt(a)
        for fill in self._fills:
            agrees = _near(b, fill) if fill <= -_LEAST_ADDED else a == b
            is_mask |= _near(a, fill) & agrees
        return np.asarray(is_mask)

    @cached_property
    def _fills(self) -> list[float]:
        low, high = math.inf, -math.inf
        for chunk in self._finite():
            low, high = min(low, chunk.min(initial=low)), max(high, chunk.max(initial=high))
        return [float(each) for each in (low, high) if abs(each) >= _LEAST_FILL and self._stands_apart(each)]

    def _stands_apart(self, fill: float) -> bool:
        repeats, largest_other = 0, 0.0
        for chunk in self._finite():
            is_fill = _near(chunk, fill)
            repeats += int(np.count_nonzero(is_fill))
            largest_other = max(largest_other, np.abs(chunk[~is_fill]).max(initial=0))
        return repeats > 1 and 0 < largest_other <= abs(fill) / _FAR

    def _finite(self) -> Iterator[_Chunk]:
        return (chunk[np.isfinite(chunk)] for chunk in self._read())


def _is_beyond_doubt(values: _Chunk) -> NDArray[np.bool_]:
    return (values <= _ALWAYS_BELOW) | (values >= _ALWAYS_ABOVE)


def _near(values: _Chunk, fill: float) -> NDArray[np.bool_]:
    return np.asarray(np.abs(values / fill - 1) <= _SPREAD)
