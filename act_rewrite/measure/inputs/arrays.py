"""Fit a user's arrays to a model's inputs. A stack that the model does not take whole is split."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from act_rewrite.errors import FileError
from act_rewrite.measure.inputs.labels import KEYS, Labeller
from act_rewrite.measure.inputs.record import Record, masks_in
from act_rewrite.measure.inputs.spec import Input, Sample, spell_shape
from act_rewrite.measure.inputs.stored import Stored, loaded

_Item = TypeVar("_Item")
Arrays: TypeAlias = Mapping[str | int, Any]
"""By the name of their input or, where a file gives no names, by its position."""


@dataclass(frozen=True)
class _Stack:
    length: int
    batch: int | None
    """How many of its rows one run takes. None if the first axis is one that the input lacks."""

    @property
    def runs(self) -> int:
        return math.ceil(self.length / (self.batch or 1))

    def part(self, value: Any, run: int) -> NDArray[Any]:
        if self.batch is None:
            return np.asarray(value[run : run + 1])[0, ...]
        return filled(np.asarray(value[run * self.batch : (run + 1) * self.batch]), self.batch)


class Fitter:
    def __init__(self, inputs: Sequence[Input], labeller: Labeller) -> None:
        self._inputs, self._labeller = {each.name: each for each in inputs}, labeller
        self.unused: set[str] = set()

    def records(self, arrays: Arrays, place: str, name: str | None = None) -> Iterator[Record]:
        """`place` is for errors, and `name` for reports."""
        values, extras = self._sorted_out(arrays, place)
        if not (stacks := self._stacks(values, place)):
            feed = self._converted({key: loaded(each) for key, each in values.items()}, place)
            origin = self._labeller.origin(name, {key: loaded(each) for key, each in extras.items()}, place)
            yield Record(feed, [origin], masks=masks_in(feed))
            return

        first = next(iter(stacks.values()))
        for run in range(first.runs):
            parts = {
                key: stacks[key].part(each, run) if key in stacks else loaded(each)
                for key, each in values.items()
            }
            feed, size = self._converted(parts, place), first.batch or 1
            origins = [
                self._labeller.origin(
                    f"{name}, row {row}" if name else f"row {row}",
                    {key: _row_of(each, row, first.length) for key, each in extras.items()},
                    f"{place}, row {row}",
                )
                for row in range(run * size, min((run + 1) * size, first.length))
            ]
            yield Record(feed, origins, first.batch is not None, size - len(origins), masks_in(feed))

    def _sorted_out(self, arrays: Arrays, place: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs, and what else is wanted. The rest is never read, so it may hold anything."""
        required = [name for name, each in self._inputs.items() if not each.has_default]
        by_position = dict(enumerate(required))
        named = {
            by_position.get(key, f"#{key}") if isinstance(key, int) else str(key): value
            for key, value in arrays.items()
        }
        if missing := [name for name in required if name not in named]:
            keys = (key if isinstance(key, str) else "an unnamed array" for key in list(arrays)[:8])
            lacking = ", ".join(map(repr, missing[:8]))
            raise FileError(f"{place} lacks the input {lacking}. It holds {', '.join(keys) or 'nothing'}.")
        extras = {
            name: value
            for name, value in named.items()
            if name not in self._inputs
            and (name in KEYS or self._labeller.keeps_extras)
            and not (isinstance(value, Stored) and value.dtype.hasobject)
        }
        self.unused.update(named.keys() - self._inputs.keys() - extras.keys())
        return {name: named[name] for name in self._inputs if name in named}, extras

    def _stacks(self, values: Mapping[str, Any], place: str) -> dict[str, _Stack]:
        """An array that the model takes whole goes to every run, unless it has a row for each."""
        shapes = {name: _shape(value) for name, value in values.items() if not self._inputs[name].is_sequence}
        stacks = {
            name: found for name, shape in shapes.items() if (found := _stack(self._inputs[name], shape))
        }
        if len({each.runs for each in stacks.values()}) > 1:
            lengths = ", ".join(f"{each.length} of '{name}'" for name, each in stacks.items())
            raise FileError(f"{place} stacks different numbers of samples: {lengths}.")
        for first in list(stacks.values())[:1]:
            for name, shape in shapes.items():
                fits = self._inputs[name].accepts((first.batch or 1, *shape[1:]))
                if name not in stacks and shape[:1] == (first.length,) and fits:
                    stacks[name] = _Stack(first.length, first.batch or 1)
        return stacks

    def _converted(self, values: Mapping[str, Any], place: str) -> Sample:
        return {
            name: [convert(item, self._inputs[name], place) for item in value]
            if self._inputs[name].is_sequence
            else convert(value, self._inputs[name], place)
            for name, value in values.items()
        }


def groups_of(items: Iterable[_Item], size: int) -> Iterator[Sequence[_Item]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def filled(rows: NDArray[Any], batch: int) -> NDArray[Any]:
    """With the last row repeated until there is a whole batch."""
    return rows[np.minimum(np.arange(batch), len(rows) - 1)]


def _stack(wanted: Input, shape: tuple[int, ...]) -> _Stack | None:
    if not (shape and shape[0]) or wanted.accepts(shape):
        return None
    if wanted.accepts(shape[1:]):
        return _Stack(shape[0], None)
    batch = wanted.shape[0] if wanted.shape else None
    if not isinstance(batch, int) or batch < 1 or (batch > 1 and len(shape) == 1):
        return None
    return _Stack(shape[0], batch) if wanted.accepts((batch, *shape[1:])) else None


def _shape(value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except (ValueError, TypeError):
        return ()  # `convert` says what is wrong


def _row_of(value: Any, row: int, length: int) -> Any:
    has_rows = len(value) == length if isinstance(value, list) else _shape(value)[:1] == (length,)
    return value[row : row + 1][0] if has_rows else loaded(value)


def convert(value: Any, wanted: Input, origin: object) -> NDArray[Any]:
    """`value` in the input's type, as long as nothing but rounding is lost."""
    about = f"{origin}: input '{wanted.name}'"
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FileError(f"{about} has rows of unequal length.") from error
    if not wanted.accepts(array.shape):
        declared = spell_shape(wanted.shape or ())
        raise FileError(f"{about} has the shape {spell_shape(array.shape)}, and the model takes {declared}.")
    if wanted.dtype == object and array.dtype.kind in "OUS":
        return array.astype(str).astype(object)
    if wanted.dtype == object or array.dtype.kind in "OUScmM" or array.dtype.names:
        held = {"U": "text", "S": "text", "O": "a null or an object"}.get(array.dtype.kind, array.dtype.name)
        takes = "text" if wanted.dtype == object else wanted.dtype.name
        raise FileError(f"{about} holds {held}, and the model takes {takes}.")
    with np.errstate(all="ignore"):
        converted = np.array(array, wanted.dtype, order="C")
        kept = np.isfinite(converted) == np.isfinite(array) if wanted.is_float else converted == array
    if not kept.all():
        raise FileError(
            f"{about} holds {array[~kept].flat[0]}, which does not fit the model's {wanted.dtype.name}."
        )
    return converted
