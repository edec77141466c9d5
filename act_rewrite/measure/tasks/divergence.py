"""The KL divergence from the original's distribution over its classes to the new model's."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from act_rewrite.measure.drift.sums import CHUNK
from act_rewrite.measure.drift.tally import class_axes_of, kind_of
from act_rewrite.measure.tasks.rows import Harm, Row
from act_rewrite.result import TaskFigure

_SUMS_TO_ONE = 1e-2  # as float16 does
_LEAST_PROBABILITY = 1e-45  # what float32 rounds to 0


class Divergence:
    def __init__(self, class_axis: int | None) -> None:
        self._class_axis = class_axis
        self._by_axis: dict[int, Harm] = defaultdict(Harm)

    def add(self, row: Row, old: NDArray[Any], new: NDArray[Any]) -> None:
        for axis in class_axes_of(old.shape, self._class_axis) if kind_of(old) == "float" else ():
            ours, theirs = (np.moveaxis(each, axis, -1).reshape(-1, old.shape[axis]) for each in (old, new))
            are_probabilities = _are_probabilities(ours)
            step = max(CHUNK // ours.shape[1], 1)
            blocks = (slice(start, start + step) for start in range(0, len(ours), step))
            found = np.concatenate([_kl(ours[each], theirs[each], are_probabilities) for each in blocks])
            if found.size:
                self._by_axis[axis].add(row, float(found.mean()), found.size)

    def result(self) -> TaskFigure | None:
        worse = max(self._by_axis.values(), key=lambda each: each.mean, default=None)
        return TaskFigure(value=worse.mean, samples=worse.rows, worst=worse.worst) if worse else None


def _are_probabilities(values: NDArray[Any]) -> bool:
    """A second softmax would flatten them, and hide nearly all of a change."""
    return bool(values.min() >= 0 and (np.abs(values.sum(1, np.float64) - 1) < _SUMS_TO_ONE).all())


def _kl(old: NDArray[Any], new: NDArray[Any], are_probabilities: bool) -> NDArray[np.float64]:
    """For each position at which the original has a distribution."""
    with np.errstate(all="ignore"):
        ours, theirs = (_log_probabilities(each, are_probabilities) for each in (old, new))
        terms = np.where(ours == -np.inf, 0, np.exp(ours) * (ours - theirs))
    found = terms.sum(1)[~np.isnan(ours).any(1)]
    return np.where(np.isnan(found), np.inf, np.maximum(found, 0))


def _log_probabilities(values: NDArray[Any], are_probabilities: bool) -> NDArray[np.float64]:
    logits = values.astype(np.float64)
    if are_probabilities:
        logits = np.log(np.maximum(logits, _LEAST_PROBABILITY))
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits
