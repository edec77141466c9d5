"""How many of its nearest neighbours each embedding keeps. Vectors wait on disk, in blocks."""

from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from act_rewrite.measure.drift.tally import kind_of
from act_rewrite.measure.spool import Spool
from act_rewrite.measure.tasks.rows import Harm, Row
from act_rewrite.result import TaskFigure

NEIGHBOURS = 10
_BLOCK = 256
_A_TIE = 1e-5  # of the distance to the last neighbour


class _Block(NamedTuple):
    rows: list[Row]
    old: NDArray[np.float64]
    new: NDArray[np.float64]


class Neighbours:
    """By cosine. Samples that the original cannot tell apart count once."""

    def __init__(self) -> None:
        self._blocks: Spool[_Block] = Spool()
        self._waiting: list[tuple[Row, NDArray[np.float64], NDArray[np.float64]]] = []
        self._seen: set[bytes] = set()
        self._widths: set[int] = set()

    def add(self, row: Row, old: NDArray[Any], new: NDArray[Any]) -> None:
        if kind_of(old) != "float" or not old.ndim:
            return
        ours, theirs = _embedding(old), _embedding(new)
        self._widths.add(ours.size)
        key = blake2b(ours.astype(np.float32).tobytes(), digest_size=12).digest()
        if key not in self._seen and len(self._widths) == 1:
            self._seen.add(key)
            self._waiting.append((Row(row.sample, row.name), ours, theirs))
        if len(self._waiting) == _BLOCK:
            self._store()

    def result(self) -> TaskFigure | None:
        if len(self._widths) != 1 or self._widths == {1}:
            return None
        self._store()
        lost, count = Harm(), min(NEIGHBOURS, len(self._seen) - 1)
        for number, block in enumerate(self._blocks):
            kept = self._kept(number, block, count) if count else np.ones(1)
            for row, share in zip(block.rows, kept, strict=True):
                lost.add(row, 1 - float(share))
        worst = [replace(each, value=round(1 - each.value, 12)) for each in lost.worst]
        return TaskFigure(value=round(1 - lost.mean, 12), samples=lost.rows, worst=worst)

    def _store(self) -> None:
        if self._waiting:
            rows, old, new = zip(*self._waiting, strict=True)
            self._blocks.append(_Block(list(rows), np.stack(old), np.stack(new)))
            self._waiting = []

    def _kept(self, number: int, block: _Block, count: int) -> NDArray[np.float64]:
        """The share of each row's new neighbours that were, in the original, as near as its last one."""
        nearest_old = nearest_new = their_old = np.empty((len(block.rows), 0))
        for other_number, other in enumerate(self._blocks):
            old, new = 1 - block.old @ other.old.T, 1 - block.new @ other.new.T
            if other_number == number:
                np.fill_diagonal(old, np.inf)
                np.fill_diagonal(new, np.inf)
            nearest_old = np.sort(np.hstack([nearest_old, old]))[:, :count]
            nearest_new, their_old = np.hstack([nearest_new, new]), np.hstack([their_old, old])
            order = np.argsort(nearest_new, kind="stable")[:, :count]
            nearest_new, their_old = (np.take_along_axis(each, order, 1) for each in (nearest_new, their_old))
        reach = nearest_old[:, -1:] + _A_TIE * np.abs(nearest_old[:, -1:])
        shares: NDArray[np.float64] = (their_old <= reach).mean(1)
        return shares


def _embedding(row: NDArray[Any]) -> NDArray[np.float64]:
    """Of unit length: the mean over its tokens or, from rank 4, over the pixels of each channel."""
    features = np.moveaxis(row, 1, -1) if row.ndim >= 4 else row
    with np.errstate(all="ignore"):
        mean = features.reshape(-1, features.shape[-1]).astype(np.float64).mean(0)
        unit: NDArray[np.float64] = np.nan_to_num(mean / np.linalg.norm(mean), posinf=0, neginf=0)
    return unit
