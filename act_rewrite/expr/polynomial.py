"""Polynomials whose variables are x and atoms: functions, such as Erf, of further polynomials."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

MAX_NUMBERS = 128
MAX_DEGREE = 12


class NoNormalForm(Exception):
    """The expression is too large or too strange to be any activation."""


@dataclass(frozen=True, order=True)
class Atom:
    op: str
    arg: Polynomial
    settings: tuple[float, ...] = ()

    @cached_property
    def shape(self) -> str:
        return f"{self.op}({self.arg.shape})"


Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, order=True)
class Polynomial:
    """A sum of terms, lowest degree first. It splits into a `shape` and the `numbers` that fill it."""

    terms: tuple[tuple[Monomial, float], ...] = ()

    @staticmethod
    def of(terms: Iterable[tuple[Monomial, float]], noise: float = 0) -> Polynomial:
        """The sum of `terms`. What is left of two that cancel to within a relative `noise` is dropped."""
        total: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            so_far = total.get(monomial, 0.0) + coefficient
            if len(monomial) > MAX_DEGREE or not math.isfinite(so_far):
                raise NoNormalForm
            total[monomial] = so_far if abs(so_far) > noise * abs(coefficient) else 0.0
        kept = [term for term in total.items() if term[1]]
        result = Polynomial(tuple(sorted(kept, key=lambda term: (_shape(term[0]), term[0]))))
        if len(result.numbers) > MAX_NUMBERS:
            raise NoNormalForm
        return result

    @cached_property
    def shape(self) -> str:
        return "+".join("*".join(_shape(monomial)[1]) or "1" for monomial, _ in self.terms)

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        return tuple(
            each
            for monomial, coefficient in self.terms
            for group in ((coefficient,), *((*atom.settings, *atom.arg.numbers) for atom in monomial))
            for each in group
        )

    def close_to(self, other: Polynomial, tolerance: float) -> bool:
        return self.shape == other.shape and all(
            math.isclose(a, b, rel_tol=tolerance) for a, b in zip(self.numbers, other.numbers, strict=True)
        )

    @property
    def offset(self) -> float:
        """The constant term."""
        return dict(self.terms).get((), 0.0)

    @property
    def slope(self) -> float:
        """The coefficient of x."""
        return dict(self.terms).get(VARIABLE.terms[0][0], 0.0)

    @property
    def is_constant(self) -> bool:
        return all(not monomial for monomial, _ in self.terms)

    def find(self, op: str) -> tuple[Atom, float]:
        """The first atom of `op`, and the coefficient of the term that holds it."""
        for monomial, coefficient in self.terms:
            for atom in monomial:
                if atom.op == op:
                    return atom, coefficient
        raise LookupError(op)

    def only(self, op: str) -> Atom | None:
        """The atom of `op` that this polynomial is, if it is no more than that."""
        match self.terms:
            case [([Atom() as atom], 1.0)] if atom.op == op:
                return atom
        return None

    def monic(self) -> tuple[float, Polynomial, float]:
        """The (a, u, b) of `a*u + b`, where u has no constant term and a first coefficient of 1."""
        varying = [term for term in self.terms if term[0]]
        if not varying:
            raise NoNormalForm
        lead = varying[0][1]
        return lead, Polynomial.of((monomial, each / lead) for monomial, each in varying), self.offset

    def plus(self, other: Polynomial, noise: float = 0) -> Polynomial:
        return Polynomial.of(self.terms + other.terms, noise)

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return self.plus(_coerce(other))

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self.plus(-_coerce(other))

    def __neg__(self) -> Polynomial:
        return self * -1

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial.of(
            (tuple(sorted(left + right, key=lambda atom: (atom.shape, atom))), a * b)
            for left, a in self.terms
            for right, b in _coerce(other).terms
        )


def number(value: float) -> Polynomial:
    return Polynomial.of([((), value)])


def atom(op: str, arg: Polynomial, *settings: float) -> Polynomial:
    return Polynomial.of([((Atom(op, arg, settings),), 1.0)])


def _coerce(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else number(value)


def _shape(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [each.shape for each in monomial]


VARIABLE = atom("x", Polynomial())
