"""onnxruntime's ops that hold an activation inside other work, each spelled out in standard ops."""

from collections.abc import Callable
from typing import Any, TypeAlias

from act_rewrite.catalog import COMPOSITES
from act_rewrite.catalog.gelu import ContribGelu, FastGelu
from act_rewrite.expr.tree import Expr, X, along, argument, call, clip, output, tanh, times
from act_rewrite.model.scope import Node
from act_rewrite.rewriter.site import Carrier, Refusal

RankOf: TypeAlias = Callable[[str], int | None]
Split: TypeAlias = tuple[Expr, Carrier]
"""The activation as an op on X, and the work around it."""

# The attributes that a fused activation's parameters stand for, in order.
PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "HardSwish": (),
    "Softplus": (),
    "Softsign": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "Celu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
    "Identity": (),
}


def layer_attributes(node: Node) -> dict[str, Any]:
    """A fused op's attributes, less those of its activation."""
    return {name: value for name, value in node.attributes.items() if not name.startswith("activation")}


def _plus(node: Node, index: int, x: Expr) -> Expr:
    return x + argument(index) if node.input(index) else x


def _present(node: Node, count: int) -> list[Expr]:
    return [argument(index) for index in range(count) if node.input(index)]


def _bias_split_gelu(node: Node, _: RankOf) -> Split:
    halves = call("Split", _plus(node, 1, X), axis=2, num_outputs=2)
    return ContribGelu(X), Carrier(output(halves, 1), factor=output(halves, 0))


def _fused_conv(node: Node, _: RankOf) -> Split:
    conv = call("Conv", *_present(node, 3), **layer_attributes(node))
    return _activation(node), Carrier(_plus(node, 3, conv))


def _fused_gemm(node: Node, _: RankOf) -> Split:
    return _activation(node), Carrier(call("Gemm", *_present(node, 3), **layer_attributes(node)))


def _fused_matmul(node: Node, rank_of: RankOf) -> Split:
    attributes = node.attributes

    def operand(index: int, letter: str) -> Expr:
        last_two, batch = attributes.get(f"trans{letter}"), attributes.get(f"transBatch{letter}")
        if not (last_two or batch):
            return argument(index)
        if (rank := rank_of(node.inputs[index])) is None:
            raise Refusal(f"its input '{node.inputs[index]}' is transposed and has no known rank")
        if rank < 2:
            return argument(index)
        axes = [*range(1, rank - 1), 0, rank - 1] if batch else [*range(rank)]
        return call("Transpose", argument(index), perm=(*axes[:-2], *axes[-2:][:: -1 if last_two else 1]))

    product = times(call("MatMul", operand(0, "A"), operand(1, "B")), attributes.get("alpha", 1))
    return _activation(node), Carrier(product)


def _activation(node: Node) -> Expr:
    attributes = node.attributes
    op = attributes.get("activation") or "Identity"
    if op == "Softmax" and isinstance(axis := attributes.get("activation_axis", -1), int):
        return along(op, X, axis)
    if op not in PARAMETERS:
        raise Refusal(f"its activation '{op}' is not one that act-rewrite knows")
    listed = dict(zip(PARAMETERS[op], attributes.get("activation_params", ()), strict=False))
    values: dict[str, Any] = {
        name: listed.get(name, attributes.get(f"activation_{name}")) for name in PARAMETERS[op]
    }
    if missing := [name for name, value in values.items() if not isinstance(value, float)]:
        raise Refusal(f"its activation {op} lacks the parameter {missing[0]}")
    if op == "Clip":
        return clip(X, values["min"], values["max"])
    if op == "ScaledTanh":
        return times(tanh(times(X, values["beta"])), values["alpha"])
    return COMPOSITES[op](X, **values) if op in COMPOSITES else call(op, X, **values)


_SPLITS: dict[str, Callable[[Node, RankOf], Split]] = {
    "com.microsoft.FastGelu": lambda node, _: (FastGelu(X), Carrier(X + argument(1))),
    "com.microsoft.BiasGelu": lambda node, _: (ContribGelu(X), Carrier(X + argument(1))),
    "com.microsoft.GemmFastGelu": lambda node, _: (
        FastGelu(X),
        Carrier(_plus(node, 2, call("MatMul", X, argument(1)))),
    ),
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.FusedConv": _fused_conv,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMulActivation": _fused_matmul,
}

CARRIERS = frozenset(_SPLITS)


def is_carrier(node: Node) -> bool:
    return node.op in _SPLITS and bool(node.input(0) and node.input(1)) and len(node.outputs) == 1


def split(node: Node, rank_of: RankOf) -> Split:
    if node.refers_to_caller:
        raise Refusal("an attribute is set by the caller of its function")
    try:
        return _SPLITS[node.op](node, rank_of)
    except (ArithmeticError, TypeError) as error:
        raise Refusal("an attribute has a value that the op does not define") from error
