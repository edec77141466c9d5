"""Both models' accuracy on the labels."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from act_rewrite.measure.drift.tally import class_axes_of, kind_of
from act_rewrite.measure.tasks.rows import Row, Scores
from act_rewrite.result import TaskFigure


class Accuracy:
    """A negative label is none. If one label does not fit the output, there is no figure at all."""

    def __init__(self, class_axis: int | None) -> None:
        self._class_axis, self._fits = class_axis, True
        self._by_axis: dict[int | None, Scores] = defaultdict(Scores)
        self._classes: dict[int | None, int] = {}

    def add(self, row: Row, old: NDArray[Any], new: NDArray[Any]) -> None:
        if row.label is None:
            return
        fitting = list(self._axes_that_fit(row, row.label.ravel(), old))
        self._fits &= bool(fitting)
        for axis, labels in fitting:
            if (known := labels >= 0).any():
                ours, theirs = ((each if axis is None else each.argmax(axis)).ravel() for each in (old, new))
                right = [float((each == labels)[known].mean()) for each in (ours, theirs)]
                self._by_axis[axis].add(row, right[0], right[1], int(known.sum()))
                classes = max(int(labels.max()) + 1, 2) if axis is None else old.shape[axis]
                self._classes[axis] = max(classes, self._classes.get(axis, 0))

    def result(self) -> TaskFigure | None:
        figures = (scores.result(1 / self._classes[axis]) for axis, scores in self._by_axis.items())
        return max(filter(None, figures), key=lambda each: each.value, default=None) if self._fits else None

    def _axes_that_fit(
        self, row: Row, labels: NDArray[Any], output: NDArray[Any]
    ) -> Iterator[tuple[int | None, NDArray[Any]]]:
        """An output of integers holds the classes themselves, and has no axis for them."""
        is_float = kind_of(output) == "float"
        axes: list[int | None] = [*class_axes_of(output.shape, self._class_axis)] if is_float else [None]
        for axis in axes:
            classes = math.inf if axis is None else output.shape[axis]
            answers = output.size if axis is None else output.size // output.shape[axis]
            own = labels
            if row.real is not None and labels.size == row.real.size != answers:
                own = labels[row.real]
            if own.size == answers and np.max(own) < classes:
                yield axis, own
