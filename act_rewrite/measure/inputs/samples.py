"""The samples of a run, and what the report says of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from act_rewrite.measure.inputs.record import Record
from act_rewrite.measure.inputs.spec import Sample
from act_rewrite.measure.spool import Spool
from act_rewrite.options import Score
from act_rewrite.result import InputReport, Notice


@dataclass(frozen=True, eq=False)
class Samples:
    records: Spool[Record]
    source: str | None = None
    """None if they are generated."""
    notices: Sequence[Notice] = ()
    seed: int | None = None
    own_cache: bool = False
    draw_more: Callable[[], Spool[Record]] | None = None
    """For generated samples: as many again of the same kinds."""
    score: Score | None = None
    encoder: str | None = None
    """The model from whose outputs they were made."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, number: int) -> Sample:
        return self.records[number].feed

    def __iter__(self) -> Iterator[Sample]:
        return (each.feed for each in self.records)

    @cached_property
    def has_padding(self) -> bool:
        return any(each.masks for each in self.records)

    def halves(self) -> tuple[Self, Self | None, Self]:
        """Some to search on, others to confirm on if there are any, and both together."""
        if self.draw_more:
            fresh = self.draw_more()
            both = Spool(chain(self.records, fresh))
            return self, replace(self, records=fresh), replace(self, records=both)
        if len(self) < 2:
            return self, None, self
        return self.only(range(0, len(self), 2)), self.only(range(1, len(self), 2)), self

    def only(self, numbers: Iterable[int]) -> Self:
        return replace(self, records=Spool(self.records[number] for number in numbers), draw_more=None)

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
            source=self.source,
            seed=self.seed,
            samples=len(self),
            shapes=first,
            ranges=ranges,
            shape_ranges={
                name: axes for name, axes in sizes.items() if any(low < high for low, high in axes)
            },
            own_cache=self.own_cache,
            encoder=self.encoder,
        )


def _first_tensor(value: Any) -> NDArray[Any]:
    return np.asarray((value[0] if value else []) if isinstance(value, list) else value)


def _widen(ends: list[Any], low: float, high: float) -> None:
    ends[:] = min(ends[0], low), max(ends[1], high)
