"""Guess the sizes of dynamic axes. The model is the judge, so there is a series of guesses."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, TypeAlias

from act_rewrite.measure.inputs.clues import Clues
from act_rewrite.measure.inputs.spec import Input
from act_rewrite.model.types import Shape

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_Axis: TypeAlias = Literal["batch", "length", "side", "past", "total"]


@dataclass(frozen=True)
class Guess:
    batch: int = 2
    length: int = 64
    """Tokens, frames or audio samples."""
    side: int = 224
    """An image's height and width."""
    has_past: bool = True
    """Whether a key-value cache holds as many steps again, or none."""
    flags: bool | None = None
    """The value of every lone boolean, or None to alternate between samples."""
    integers: int | None = None
    """The value of every integer of unknown meaning, or None to vary them."""


# Masks, lengths and caches follow the data, so that is sized first.
_ORDER = ("data", "positions", "cache", "lengths", "mask", "padding")

# Lengths and sides.
_SCALES = [
    (64, 224),
    (128, 256),
    (32, 48),
    (512, 64),
    (576, 32),
    (16000, 320),
    (256, 128),
    (16, 512),
    (8, 16),
    (2, 2),
    (1, 1),
]
_VARIATIONS = [
    Guess(),
    Guess(batch=1),
    Guess(batch=1, flags=True),
    Guess(batch=1, has_past=False, flags=False),
    Guess(batch=1, integers=1),
    Guess(batch=1, integers=0),
]


def guesses(inputs: Sequence[Input]) -> Iterator[Guess]:
    """The likeliest first. Only a waveform gets the longest size, at which attention would not fit."""
    has_waveform = any(
        each.is_float and each.shape and len(each.shape) <= 3 and not isinstance(each.shape[-1], int)
        for each in inputs
    )
    pairs = product(enumerate(_SCALES), enumerate(_VARIATIONS))
    for (_, (length, side)), (_, variation) in sorted(pairs, key=lambda pair: pair[0][0] + pair[1][0]):
        yield replace(variation, length=length if has_waveform else min(length, 512), side=side)
    yield Guess(batch=2, length=2, side=2)


class Sizer:
    """Gives every input a shape. Axes of one name get one size."""

    def __init__(
        self,
        inputs: Sequence[Input],
        clues: Mapping[str, Clues],
        dims: Mapping[str, int],
        shapes: Mapping[str, Sequence[int]],
    ) -> None:
        self._inputs, self._clues = inputs, clues
        self._has_cache = any(each.role == "cache" for each in clues.values())
        self._templates: dict[str, Shape] = {}
        self._named: dict[str, int] = {}
        for each in inputs:
            found = clues[each.name]
            template = list((None,) * (found.rank or 2) if each.shape is None else each.shape)
            for axis, size in found.sizes.items():
                if -len(template) <= axis < len(template):
                    if isinstance(name := template[axis], str):
                        self._named[name] = size
                    elif name is None:
                        template[axis] = size
            self._templates[each.name] = tuple(shapes.get(each.name, template))
        for each in inputs:
            given = zip(each.shape or (), shapes.get(each.name, ()), strict=False)
            self._named |= {name: size for name, size in given if isinstance(name, str)}
        self._named |= dims

    def shapes(self, guess: Guess) -> Shapes:
        sizes: dict[_Axis, int] = {"batch": guess.batch, "length": guess.length, "side": guess.side}
        sizes["past"] = guess.length if guess.has_past else 0
        named = dict(self._named)
        shapes: Shapes = {}
        for each in sorted(self._inputs, key=lambda each: _ORDER.index(self._clues[each.name].role)):
            sizes["total"] = self.past(shapes) + self.steps(shapes)
            template, shape = self._templates[each.name], []
            for axis, size in enumerate(template):
                if not isinstance(size, int):
                    guessed = sizes[self._kind(each, template, axis)]
                    size = named.setdefault(size, _evaluate(size, named) or guessed) if size else guessed
                shape.append(size)
            if not shapes and len(shape) > 1 and self._kind(each, template, 0) == "batch":
                sizes["batch"] = shape[0]  # the main input's batch may be fixed, or given
            shapes[each.name] = tuple(shape)
        return shapes

    def steps(self, shapes: Shapes) -> int:
        """The length of the main input: its first dynamic axis after the batch, or else its second axis."""
        for each in self._inputs:
            shape = shapes.get(each.name, ())
            if self._clues[each.name].role == "data" and len(shape) > 1:
                dynamic = [
                    axis for axis, size in enumerate(each.shape or ()) if axis and not isinstance(size, int)
                ]
                return shape[dynamic[0] if dynamic else 1]
        return 1

    def past(self, shapes: Shapes) -> int:
        """How many steps the key-value cache holds."""
        for each in self._inputs:
            if self._clues[each.name].role == "cache" and each.name in shapes and "encoder" not in each.name:
                for axis, size in enumerate(declared := each.shape or ()):
                    if not isinstance(size, int) and self._kind(each, declared, axis) == "past":
                        return shapes[each.name][axis]
        return 0

    def _kind(self, each: Input, template: Shape, axis: int) -> _Axis:
        name, role, rank = str(template[axis] or "").lower(), self._clues[each.name].role, len(template)
        if "batch" in name or (name in ("n", "b", "bs") and rank > 1 and axis == 0):
            return "batch"
        if "total" in name or ("past" in name and "+" in name):
            return "total"
        # A recurrent state or a stacked cache has its few layers first, and then the batch.
        is_state = role == "cache" or re.search("state|^[hc]0?$", each.name)
        is_stacked = bool(is_state) and rank > 2 and template[0] in range(1, 5)
        says_length = re.search("seq|len|time|frame|token", name)
        if axis == is_stacked and not says_length and (rank > 1 or role == "lengths"):
            return "batch"
        if "encoder" in each.name or "encoder" in name:
            return "length"
        if role == "cache" or "past" in name:
            return "past"
        if role == "mask" and self._has_cache and axis == rank - 1:
            return "total"
        return "side" if rank == 4 and each.dtype.itemsize <= 4 and role == "data" else "length"


def _evaluate(name: str, known: Mapping[str, int]) -> int | None:
    """The size of an axis that is named like `a + b` or `2*a`, once its terms are known.

    A cache's `past + 1` is not taken at its word, because exporters write it for any number of new steps.
    """
    terms = [[factor.strip() for factor in term.split("*")] for term in name.split("+")]
    if "past" in name and terms[-1] == ["1"]:
        return None
    total = 0
    for factors in terms:
        term = 1
        for factor in factors:
            if factor not in known and not (factor.isdecimal() and len(factor) < 9):
                return None
            term *= known[factor] if factor in known else int(factor)
        total += term
    return total
