"""Print an expression as a formula."""

import math
from collections import Counter

from act_rewrite.expr.tree import Expr, X, bare, nodes

_INFIX = {"Greater": (">", 0), "Add": ("+", 1), "Sub": ("-", 1), "Mul": ("*", 2), "Div": ("/", 2)}


def show(expr: Expr) -> str:
    """A formula whose brackets give the grouping. A value that is used twice gets a name."""
    uses = Counter(arg for node in nodes(expr) for arg in node.args)
    shared = [node for node in nodes(expr) if node.args and uses[node] > 1]
    names = {X: "x", **dict(zip(shared, "zuvwpqrst", strict=False))}

    def operand(node: Expr, binding: int = -1) -> str:
        if node in names:
            return names[node]
        loose = node.op in _INFIX and _INFIX[node.op][1] <= binding
        return f"({spell(node)})" if loose else spell(node)

    def spell(node: Expr) -> str:
        if node.is_constant:
            return _number(node.value)
        if node.op in _INFIX:
            sign, binding = _INFIX[node.op]
            return f"{operand(node.args[0], binding)} {sign} {operand(node.args[1], binding)}"
        settings = [
            f"{name}={_number(value) if isinstance(value, float) else value}"
            for name, value in node.attributes.items()
            if value not in (math.inf, -math.inf)
        ]
        return f"{bare(node.op)}({', '.join([*map(operand, node.args), *settings])})"

    return "; ".join([*(f"{names[node]} = {spell(node)}" for node in shared if node in names), operand(expr)])


def _number(value: float) -> str:
    return f"{value:.6g}"
