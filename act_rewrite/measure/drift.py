"""How far two sets of outputs are apart. A pure function of the arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from act_rewrite.result import OutputDrift

Outputs = Mapping[str, Any]

# A reference hides drift if its values are this small on average, or this close together for their size.
_NEARLY_ZERO = 1e-3
_NEARLY_CONSTANT = 1e-4


def drift(expected: Sequence[Outputs], actual: Iterator[Outputs] | Sequence[Outputs]) -> list[OutputDrift]:
    """The drift of each output, over all samples."""
    tallies = {name: Tally(name) for name in expected[0]}
    for reference, other in zip(expected, actual, strict=True):
        for name, tally in tallies.items():
            if name in other:
                tally.add(reference[name], other[name])
            else:
                tally.mismatch = "is missing"
    return [tally.result() for tally in tallies.values()]


def _arrays(value: Any) -> list[NDArray[Any]]:
    """The tensors of an output, which may be a sequence, a map or an absent optional."""
    if isinstance(value, list):
        return [array for each in value for array in _arrays(each)]
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)])]
    return [] if value is None else [np.asarray(value)]


def _is_text(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "OUS"


@dataclass
class Tally:
    """The drift of one output, gathered a sample at a time."""

    name: str
    dtype: str = "empty"
    discrete: bool = False
    text: bool = False
    mismatch: str | None = None
    elements: int = 0
    compared: int = 0
    new_nonfinite: int = 0
    reference_nonfinite: int = 0
    max_abs: float = 0
    sum_abs: float = 0
    mass: float = 0
    # Euclidean norms, which are combined with hypot so that they cannot overflow.
    error: float = 0
    reference: float = 0
    other: float = 0
    agreed: int = 0
    votes: int = 0
    low: float = math.inf
    high: float = -math.inf

    def add(self, expected: Any, actual: Any) -> None:
        ours, theirs = _arrays(expected), _arrays(actual)
        if len(ours) != len(theirs):
            self.mismatch = f"changed from {len(ours)} tensors to {len(theirs)}"
            return
        for a, b in zip(ours, theirs, strict=True):
            self.text, self.discrete = _is_text(a), a.dtype.kind in "OUSiub"
            self.dtype = "string" if self.text else a.dtype.name
            if a.shape != b.shape:
                self.mismatch = f"changed shape from {list(a.shape)} to {list(b.shape)}"
            elif self.text != _is_text(b):
                self.mismatch = f"changed type from {a.dtype} to {b.dtype}"
            elif a.size:
                self._vote(a, b)
                # Each string counts as the number 1, and one that differs as 0.
                self._numbers(*((np.ones(a.shape), a == b) if self.text else (a, b)))

    def _vote(self, a: NDArray[Any], b: NDArray[Any]) -> None:
        """Discrete values vote one by one. Others vote along their last axis, not counting axes of size 1."""
        classes = [axis for axis, size in enumerate(a.shape) if size > 1 and (axis or a.ndim == 1)]
        if not self.discrete:
            if not classes:
                return
            a, b = a.argmax(classes[-1]), b.argmax(classes[-1])
        self.agreed += int(np.count_nonzero(a == b))
        self.votes += a.size

    def _numbers(self, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        a, b = (np.asarray(each, np.float64).ravel() for each in (expected, actual))
        self.elements += a.size
        if not (both := np.isfinite(a) & np.isfinite(b)).all():
            self.reference_nonfinite += int(np.count_nonzero(~np.isfinite(a)))
            self.new_nonfinite += int(np.count_nonzero(~np.isfinite(b) & (a != b) & ~np.isnan(a)))
            a, b = a[both], b[both]
        if a.size:
            with np.errstate(over="ignore"):
                gap = np.abs(a - b)
                self.mass += float(np.abs(a).sum())
            self.compared += a.size
            self.max_abs, self.sum_abs = max(self.max_abs, float(gap.max())), self.sum_abs + float(gap.sum())
            self.error, self.reference, self.other = (
                math.hypot(so_far, _norm(values))
                for so_far, values in ((self.error, gap), (self.reference, a), (self.other, b))
            )
            self.low, self.high = min(self.low, float(a.min())), max(self.high, float(a.max()))

    def result(self) -> OutputDrift:
        figures: dict[str, Any] = {}
        if self.compared and not self.mismatch:
            figures = {
                "max_abs": self.max_abs,
                "mean_abs": self.sum_abs / self.compared,
                "rel_l2": self.error / self.reference if self.reference else math.inf if self.error else 0.0,
                "cosine": None if self.text else self._cosine(),
                "top1": self.agreed / self.votes if self.votes else None,
                "flat": not self.text and self._is_flat(),
            }
        return OutputDrift(
            name=self.name,
            dtype=self.dtype,
            discrete=self.discrete,
            mismatch=self.mismatch,
            elements=self.elements,
            new_nonfinite=self.new_nonfinite,
            reference_nonfinite=self.reference_nonfinite,
            **figures,
        )

    def _is_flat(self) -> bool:
        """Probabilities over many classes are small too, but each row of them adds up to 1."""
        nearly_zero = self.mass < _NEARLY_ZERO * self.compared and self.mass < max(self.votes, 1) / 2
        spread, size = self.high - self.low, max(abs(self.low), abs(self.high))
        return nearly_zero or (self.compared > 1 and spread <= _NEARLY_CONSTANT * size)

    def _cosine(self) -> float:
        """By the law of cosines, which gives exactly 1 for equal outputs."""
        if not (self.reference and self.other):
            return float(self.reference == self.other)
        stretch = abs(self.reference - self.other)
        turn = ((self.error - stretch) / self.reference) * ((self.error + stretch) / self.other)
        return min(1.0, max(-1.0, 1 - turn / 2))


def _norm(values: NDArray[np.float64]) -> float:
    largest = float(np.abs(values).max())
    # Not a BLAS call: its threads would go on spinning while latency is measured.
    return (
        largest * math.sqrt(float(np.square(values / largest).sum())) if 0 < largest < math.inf else largest
    )
