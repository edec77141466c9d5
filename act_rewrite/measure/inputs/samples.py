"""The samples of a run, and what the report says of them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from act_rewrite.measure.inputs.spec import Sample
from act_rewrite.measure.spool import Spool
from act_rewrite.result import InputReport


@dataclass(frozen=True, eq=False)
class Samples:
    items: Spool
    source: Path | None = None
    unused: frozenset[str] = frozenset()
    """Names in the files that the model has no input for."""
    seed: int | None = None
    own_cache: bool = False
    draw_more: Callable[[], Spool] | None = None
    """For generated samples: as many again of the same kinds."""

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, number: int) -> Sample:
        return self.items[number]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.items)

    def halves(self) -> tuple[Self, Self | None, Self]:
        """Some to search on, others to confirm on if there are any, and both together."""
        if self.draw_more:
            fresh = self.draw_more()
            return self, replace(self, items=fresh), replace(self, items=Spool(chain(self, fresh)))
        if len(self) < 2:
            return self, None, self
        even, odd = (Spool(self[n] for n in range(start, len(self), 2)) for start in (0, 1))
        return replace(self, items=even), replace(self, items=odd), self

    def only(self, numbers: Iterable[int]) -> Self:
        return replace(self, items=Spool(self[number] for number in numbers), draw_more=None)

    def report(self) -> InputReport:
        first: dict[str, list[int]] = {}
        sizes: dict[str, list[list[int]]] = {}
        ranges: dict[str, list[float]] = {}
        for sample in self:
            for name, value in sample.items():
                array = _first_tensor(value)
                first.setdefault(name, list(array.shape))
                so_far = sizes.setdefault(name, [[size, size] for size in array.shape])
                for ends, size in zip(so_far, array.shape, strict=False):
                    _widen(ends, size, size)
                if array.size and array.dtype != object:
                    low, high = float(array.min()), float(array.max())
                    _widen(ranges.setdefault(name, [low, high]), low, high)
        return InputReport(
            generated=self.source is None,
            source=None if self.source is None else str(self.source),
            seed=self.seed,
            samples=len(self),
            shapes=first,
            ranges=ranges,
            shape_ranges={
                name: axes for name, axes in sizes.items() if any(low < high for low, high in axes)
            },
            own_cache=self.own_cache,
        )


def _first_tensor(value: Any) -> NDArray[Any]:
    return np.asarray((value[0] if value else []) if isinstance(value, list) else value)


def _widen(ends: list[Any], low: float, high: float) -> None:
    ends[:] = min(ends[0], low), max(ends[1], high)
