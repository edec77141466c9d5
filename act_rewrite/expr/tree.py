"""The expression type, and the primitive ops from which formulas are written.

An op is named as in ONNX, with its domain in front unless it is standard: `com.microsoft.FastGelu`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

Operand: TypeAlias = "Expr | float"


@dataclass(frozen=True, eq=False)
class Expr:
    """An op applied to expressions. Build one with `call`, so that equal expressions are one object."""

    op: str
    args: tuple[Expr, ...]
    attributes: Mapping[str, Any]
    meaning: Expr | None
    """What a composite op such as HardSwish computes, in primitive ops."""

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def value(self) -> float:
        """The number that a constant holds."""
        return float(self.attributes["value"])

    def __add__(self, other: Operand) -> Expr:
        return call("Add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return call("Sub", self, other)

    def __mul__(self, other: Operand) -> Expr:
        return call("Mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return call("Div", self, other)

    def __pow__(self, other: Operand) -> Expr:
        return call("Pow", self, other)

    def __neg__(self) -> Expr:
        return self * -1

    def __radd__(self, other: float) -> Expr:
        return call("Add", other, self)

    def __rsub__(self, other: float) -> Expr:
        return call("Sub", other, self)

    def __rmul__(self, other: float) -> Expr:
        return call("Mul", other, self)

    def __rtruediv__(self, other: float) -> Expr:
        return call("Div", other, self)


_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def call(op: str, /, *operands: Operand, meaning: Expr | None = None, **attributes: Any) -> Expr:
    """`op` applied to `operands`. Attribute values must be hashable."""
    args = tuple(each if isinstance(each, Expr) else constant(each) for each in operands)
    key = (op, args, meaning, frozenset(attributes.items()))
    if (expr := _interned.get(key)) is None:
        expr = _interned[key] = Expr(op, args, attributes, meaning)
    return expr


def constant(value: float, shape: tuple[int, ...] = ()) -> Expr:
    """A tensor of the surrounding float type, filled with one number."""
    return call("constant", value=float(value), shape=shape)


def argument(index: int) -> Expr:
    """The `index`th of the tensors that an expression is applied to."""
    return call("argument", index=index)


def operand(index: int, usual: float) -> Expr:
    """A further tensor, such as a slope for each channel. Where a number is needed, `usual` stands in."""
    return call("operand", index=index, usual=usual)


def reference(name: str, usual: float) -> Expr:
    """An attribute that the callers of a function set. Where a number is needed, `usual` stands in for it."""
    return call("reference", name=name, usual=usual)


X = argument(0)


@lru_cache(maxsize=4096)
def nodes(expr: Expr) -> tuple[Expr, ...]:
    """Every distinct subexpression, operands first."""
    return (*dict.fromkeys(node for arg in expr.args for node in nodes(arg)), expr)


def ops(expr: Expr) -> tuple[str, ...]:
    """The ops that `expr` needs, in order of first use."""
    return tuple(dict.fromkeys(node.op for node in nodes(expr) if node.args))


def bare(op: str) -> str:
    """An op's name without its domain."""
    return op.rpartition(".")[2]


@lru_cache(maxsize=4096)
def substitute(expr: Expr, old: Expr, new: Expr) -> Expr:
    """`expr` with `new` wherever it had `old`."""
    if expr is old:
        return new
    args = (substitute(arg, old, new) for arg in expr.args)
    return call(
        expr.op, *args, meaning=expr.meaning and substitute(expr.meaning, old, new), **expr.attributes
    )


def same_nodes(a: Expr, b: Expr, tolerance: float) -> bool:
    """Whether two expressions are the same ops in the same grouping, operand order aside."""
    if a is b:
        return True
    if a.op != b.op or len(a.args) != len(b.args) or a.attributes.keys() != b.attributes.keys():
        return False
    if not all(_same(value, b.attributes[name], tolerance) for name, value in a.attributes.items()):
        return False
    orders = (b.args, b.args[::-1]) if a.op in ("Add", "Mul", "Max", "Min") else (b.args,)
    return any(
        all(same_nodes(left, right, tolerance) for left, right in zip(a.args, order, strict=True))
        for order in orders
    )


def _same(a: object, b: object, tolerance: float) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance)
    return a == b


@dataclass(frozen=True, eq=False)
class Composite:
    """An op that is shorthand for a formula. Calling it gives one node, which knows that formula."""

    op: str
    formula: Callable[..., Expr]
    defaults: Mapping[str, Any]

    def __call__(self, x: Expr, /, **attributes: Any) -> Expr:
        attributes = {name: type(usual)(attributes.get(name, usual)) for name, usual in self.defaults.items()}
        return call(self.op, x, meaning=self.formula(x, **attributes), **attributes)


def composite(op: str, formula: Callable[..., Expr], **defaults: Any) -> Composite:
    return Composite(op, formula, defaults)


erf = partial(call, "Erf")
exp = partial(call, "Exp")
log = partial(call, "Log")
sqrt = partial(call, "Sqrt")
tanh = partial(call, "Tanh")
sigmoid = partial(call, "Sigmoid")
relu = partial(call, "Relu")
sign = partial(call, "Sign")
absolute = partial(call, "Abs")
maximum = partial(call, "Max")
minimum = partial(call, "Min")
greater = partial(call, "Greater")
where = partial(call, "Where")


def clip(x: Expr, low: float = -math.inf, high: float = math.inf) -> Expr:
    return call("Clip", x, min=float(low), max=float(high))


def along(op: str, x: Expr, axis: float) -> Expr:
    """Softmax, ReduceMax or ReduceSum over the axes that Softmax's `axis` stands for, keeping the rank."""
    return call(op, x, axis=int(axis))


def times(x: Expr, factor: float) -> Expr:
    """`x * factor`, without a node when the factor is 1."""
    return x if factor == 1 else x * factor


def over(x: Expr, divisor: float) -> Expr:
    """`x / divisor`, without a node when the divisor is 1."""
    return x if divisor == 1 else x / divisor
