"""Tell which activation an expression is, by comparing normal forms."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from act_rewrite.catalog import ACTIVATIONS
from act_rewrite.catalog.activation import Activation, Form, Parameters
from act_rewrite.catalog.figures import gap
from act_rewrite.expr.evaluate import Array, evaluate
from act_rewrite.expr.normal import normal_form
from act_rewrite.expr.polynomial import VARIABLE, NoNormalForm, Polynomial
from act_rewrite.expr.tree import Expr, X, ops

# A factor this close to 1 is more likely a wrong constant than a scale that was merged in.
_SUSPECT_SCALE = 0.25
_NEAR = 1.0

_BEND: Array = np.linspace(-4, 4, 81)
_WIDE: Array = np.concatenate([_BEND, [-50, -20, -10, -6, 6, 10, 20, 50]])

# A formula that does not fit may have no normal form, lack the atom that a reader asks for, or
# yield a parameter of zero that is then divided by.
_DOES_NOT_FIT = (NoNormalForm, LookupError, ArithmeticError)


@dataclass(frozen=True, eq=False)
class Match:
    """An expression is `scale` times `function`, which is one of the functions of `activation`."""

    activation: Activation
    parameters: Parameters
    function: Expr
    scale: float = 1
    operands: Mapping[str, Expr | float] = field(default_factory=dict)
    """In place of `parameters`, where any of those is a tensor."""

    def error_of(self, expr: Expr) -> float:
        """The largest change in the result if `expr` takes the place of the function."""
        return gap(self.function, expr).size * abs(self.scale)

    def written_as(self, form: Form) -> Expr:
        return _instance(form, tuple((self.operands or self.parameters).items()))


@dataclass(frozen=True)
class NearMiss:
    activation: Activation
    gap: float
    """The largest difference on [-4, 4], or infinity if only the gate is there."""


@lru_cache(maxsize=4096)
def recognise(expr: Expr, tolerance: float) -> Match | None:
    """The activation that `expr` is, with coefficients compared to a relative `tolerance`."""
    owners = [each for each in ACTIVATIONS.values() if expr.args == (X,) and _owns(each, expr.op)]
    scaled = None
    for activation in dict.fromkeys([*owners, *ACTIVATIONS.values()]):
        is_owner = activation in owners
        with suppress(*_DOES_NOT_FIT):
            normal = normal_form(expr, tolerance)
            parameters = _attributes(activation, expr) if is_owner else activation.read(normal)
            for function, expected in _functions(activation, tuple(parameters.items()), tolerance):
                if normal.shape != expected.shape:
                    continue
                if normal.close_to(expected, tolerance) and _agree(expr, function, 1, tolerance, parameters):
                    return Match(activation, parameters, function)
                scale = normal.numbers[0] / expected.numbers[0]
                may_scale = is_owner or (activation.gated and abs(scale - 1) > _SUSPECT_SCALE)
                fits = may_scale and normal.close_to(expected * scale, tolerance)
                if fits and scaled is None and _agree(expr, function, scale, tolerance, parameters):
                    scaled = Match(activation, parameters, function, scale)
    return scaled


@lru_cache(maxsize=4096)
def near_miss(expr: Expr, tolerance: float) -> NearMiss | None:
    """The gated activation that an unrecognised `expr` resembles, or whose gate it holds."""
    misses = []
    with suppress(NoNormalForm):
        normal = normal_form(expr, tolerance)
        for activation in filter(lambda each: each.gated, ACTIVATIONS.values()):
            for function, expected in _functions(activation, tuple(activation.parameters.items()), tolerance):
                if _gates(normal) & _gates(expected):
                    size = float(np.abs(evaluate(expr, _BEND) - evaluate(function, _BEND)).max())
                    if size <= _NEAR:
                        misses.append((normal.shape != expected.shape, size, activation))
                if _shares_a_telling_atom(normal, expected, tolerance):
                    misses.append((True, math.inf, activation))
    if not misses:
        return None
    _, size, activation = min(misses, key=lambda miss: miss[:2])
    return NearMiss(activation, size)


def owner_of(op: str) -> Activation | None:
    """The most general activation that `op` computes."""
    return next((each for each in reversed(ACTIVATIONS.values()) if _owns(each, op)), None)


@lru_cache(maxsize=4096)
def _owns(activation: Activation, op: str) -> bool:
    lone_ops = (activation.usual(form) for form in activation.forms if not form.swap)
    return any(op == each.op for each in activation.composites) or any(
        (each.args == (X,) or each.meaning) and ops(each) == (op,) for each in lone_ops
    )


def _attributes(activation: Activation, op: Expr) -> Parameters:
    return {name: op.attributes.get(name, usual) for name, usual in activation.parameters.items()}


@lru_cache(maxsize=4096)
def _instance(form: Form, parameters: tuple[tuple[str, Expr | float], ...]) -> Expr:
    return form.formula(X, **dict(parameters))


@lru_cache(maxsize=4096)
def _functions(
    activation: Activation, parameters: tuple[tuple[str, float], ...], tolerance: float
) -> tuple[tuple[Expr, Polynomial], ...]:
    """Each normal form under which `activation` is found, beside a formula for its function."""

    def spelled() -> Iterator[tuple[Expr, Expr]]:
        for form in activation.forms:
            if not form.swap:
                yield _instance(form, parameters), _instance(form, parameters)
        for spelling in activation.spellings:
            yield _instance(activation.forms[0], parameters), spelling(X, **dict(parameters))

    found: dict[Polynomial, Expr] = {}
    for function, spelling in spelled():
        with suppress(NoNormalForm):
            found.setdefault(normal_form(spelling, tolerance), function)
    return tuple((function, normal) for normal, function in found.items())


def _agree(expr: Expr, function: Expr, scale: float, tolerance: float, parameters: Parameters) -> bool:
    """A veto on the algebra: values must agree too, wherever the spelling does not overflow.

    The algebra does not tell Greater from GreaterOrEqual, so the parameters are among the points.
    """
    x = np.concatenate([_WIDE, *([each, -each] for each in parameters.values())])
    actual, expected = evaluate(expr, x), evaluate(function, x) * scale
    finite = np.isfinite(actual) & np.isfinite(expected)
    slack = 8 * tolerance * np.maximum(abs(scale) * (1 + np.abs(x)), np.abs(expected))
    return bool(np.all(np.abs(actual[finite] - expected[finite]) <= slack[finite]))


def _gates(normal: Polynomial) -> set[str]:
    """The ops of the atoms that multiply x."""
    (x,), _ = VARIABLE.terms[0]
    return {each.op for monomial, _ in normal.terms if x in monomial for each in monomial} - {x.op}


def _shares_a_telling_atom(normal: Polynomial, expected: Polynomial, tolerance: float) -> bool:
    """Any Erf points to a GELU, and so does a Sigmoid of its cubic. A Sigmoid of a line points nowhere."""
    ours, theirs = ([each for monomial, _ in poly.terms for each in monomial] for poly in (normal, expected))
    return any(
        a.op == b.op == "Erf"
        or (a.op == b.op == "Sigmoid" and len(b.arg.terms) > 1 and a.arg.close_to(b.arg, tolerance))
        for a in ours
        for b in theirs
    )
