"""Turn expressions into nodes that are legal at a scope's opset."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from act_rewrite.expr.tree import Expr, bare, nodes, ops
from act_rewrite.model.opsets import first_opset, schema
from act_rewrite.model.scope import Node, Scope
from act_rewrite.model.types import type_name
from act_rewrite.rewriter.site import Refusal

_BROADCASTS_FROM = {"Max": 8, "Min": 8} | dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "Greater"), 7)
_AXES_ARE_AN_INPUT_FROM = {"ReduceSum": 13, "ReduceMax": 18}


@dataclass(frozen=True, eq=False)
class Patch:
    """`root` is to be replaced by `expr`, applied to `inputs`. Nodes that only it needed then go."""

    scope: Scope
    root: Node
    expr: Expr
    inputs: tuple[str, ...]
    types: frozenset[int]
    rank: int | None = None
    """The rank of the values that `expr` reduces, where the opset makes it matter."""

    def __post_init__(self) -> None:
        if reason := _why_illegal(self.expr, self.scope.opset, self.types):
            raise Refusal(reason)

    @property
    def ops(self) -> tuple[str, ...]:
        return ops(self.expr)

    @property
    def reads(self) -> list[str]:
        return [self.inputs[node.attributes["index"]] for node in nodes(self.expr) if node.op == "argument"]


@lru_cache(maxsize=1024)
def _why_illegal(expr: Expr, opset: int, types: frozenset[int]) -> str | None:
    for node in nodes(expr):
        needs_constants = node.op in ("constant", "reference", "Clip" if opset >= 11 else "Gemm")
        if needs_constants and len(types) != 1 and not schema("CastLike", opset):
            return "its float type is not known, and constants of an unknown type need opset 15"
        if not node.args or node.op == "output" or "." in node.op:
            continue
        if (definition := schema(node.op, opset)) is None:
            first = first_opset(node.op)
            return (
                f"{node.op} needs opset {first} and the model has {opset}"
                if first
                else f"ONNX has no {node.op}"
            )
        if opset < _BROADCASTS_FROM.get(node.op, 0):
            return (
                f"{node.op} cannot broadcast below opset {_BROADCASTS_FROM[node.op]} and the model has "
                f"{opset}"
            )
        # The first input of Where is its condition, and the second of Reshape a shape.
        formals = definition.inputs[
            1 if node.op == "Where" else 0 : 1 if node.op == "Reshape" else len(node.args)
        ]
        for each in sorted(types):
            if any(
                f"tensor({TensorProto.DataType.Name(each).lower()})" not in formal.types for formal in formals
            ):
                return f"{node.op} does not take {type_name(each)} at opset {opset}"
    return None


class Names:
    """Hands out names that nothing in the model has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._next = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._next:
            name = f"{wanted}_{self._next[wanted]}"
            self._next[wanted] += 1
        self._next[name] = 1
        return name


class Emitter:
    """Writes the patches of one scope, in file order, so that they can share Constant nodes.

    Constant nodes are legal everywhere. Initializers are not in functions, nor before IR version 4.
    """

    def __init__(self, opset: int, names: Names) -> None:
        self._opset, self._names = opset, names
        self._constants: dict[object, str] = {}
        self._emitted: list[NodeProto] = []

    def emit(self, patch: Patch) -> list[NodeProto]:
        self._emitted = []
        values: dict[Expr, list[str]] = {}
        for expr in nodes(patch.expr):
            if expr.op == "argument":
                values[expr] = [patch.inputs[expr.attributes["index"]]]
            elif expr.op == "output":
                values[expr] = [values[expr.args[0]][expr.attributes["index"]]]
            elif expr.op == "reference":
                values[expr] = [self._reference(patch, expr.attributes["name"])]
            elif expr.is_constant:
                values[expr] = [self._float(patch, expr.value, expr.attributes["shape"])]
            else:
                values[expr] = self._op(patch, expr, [values[arg][0] for arg in expr.args])

        # The last node takes over from the old root, so that the site keeps its name.
        last, old = self._emitted[-1], patch.root.proto
        last.output[0] = old.output[0]
        last.ClearField("name")
        for field in ("name", "doc_string"):
            if isinstance(text := getattr(old, field), str) and text:
                setattr(last, field, text)
        last.metadata_props.extend(old.metadata_props)
        return self._emitted

    def _op(self, patch: Patch, expr: Expr, inputs: list[str]) -> list[str]:
        attributes, outputs = dict(expr.attributes), 1
        if expr.op == "Clip":
            attributes = {name: bound for name, bound in attributes.items() if math.isfinite(bound)}
            if self._opset >= 11:
                bounds = [attributes.pop(name, None) for name in ("min", "max")]
                inputs += ["" if bound is None else self._float(patch, bound, ()) for bound in bounds]
                while not inputs[-1]:
                    inputs.pop()
        elif expr.op in _AXES_ARE_AN_INPUT_FROM:
            axes = self._axes(attributes.pop("axis"), patch.rank)
            if self._opset >= _AXES_ARE_AN_INPUT_FROM[expr.op]:
                inputs.append(self._constant(TensorProto.INT64, axes[0], (1,)))
            else:
                attributes["axes"] = axes
        elif expr.op == "Gemm" and self._opset < 11 and len(inputs) == 2:
            inputs.append(self._float(patch, 0, ()))  # C is not yet optional
        elif expr.op == "Split":
            outputs = attributes["num_outputs"] if self._opset >= 18 else attributes.pop("num_outputs")
        return self._node(f"{patch.root.name}/{bare(expr.op)}", expr.op, inputs, attributes, outputs)

    def _axes(self, axis: int, rank: int | None) -> list[int]:
        if self._opset >= 13:
            return [axis]
        return list(range(axis % rank, rank) if rank else range(axis, 0))

    def _float(self, patch: Patch, value: float, shape: tuple[int, ...]) -> str:
        if len(patch.types) == 1:
            return self._constant(min(patch.types), value, shape)
        widest = TensorProto.DOUBLE if TensorProto.DOUBLE in patch.types else TensorProto.FLOAT
        inputs = [self._constant(widest, value, shape), patch.inputs[0]]
        return self._node(f"{patch.root.name}/CastLike", "CastLike", inputs, {})[0]

    def _reference(self, patch: Patch, attribute: str) -> str:
        (value,) = self._node(f"{patch.root.name}/{attribute}", "Constant", [], {})
        self._emitted[-1].attribute.add(
            name="value_float", type=AttributeProto.FLOAT, ref_attr_name=attribute
        )
        if patch.types == {TensorProto.FLOAT}:
            return value
        if len(patch.types) == 1:
            return self._node(f"{patch.root.name}/Cast", "Cast", [value], {"to": min(patch.types)})[0]
        return self._node(f"{patch.root.name}/CastLike", "CastLike", [value, patch.inputs[0]], {})[0]

    def _constant(self, element_type: int, value: float, shape: tuple[int, ...]) -> str:
        key = (element_type, value, shape)
        if key not in self._constants:
            with np.errstate(over="ignore"):
                array = np.full(shape, value).astype(helper.tensor_dtype_to_np_dtype(element_type))
            attributes = {"value": numpy_helper.from_array(array)}
            (self._constants[key],) = self._node("act_rewrite/Constant", "Constant", [], attributes)
        return self._constants[key]

    def _node(
        self, name: str, op: str, inputs: list[str], attributes: dict[str, Any], outputs: int = 1
    ) -> list[str]:
        domain, _, op_type = op.rpartition(".")
        name = self._names.fresh(name)
        results = [self._names.fresh(f"{name}_output_{index}") for index in range(outputs)]
        attributes = {key: value for key, value in attributes.items() if value != ()}
        self._emitted.append(
            helper.make_node(op_type, inputs, results, name, domain=domain or None, **attributes)
        )
        return results
