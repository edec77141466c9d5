"""What the standard allows of an op at an opset, and the types of its results."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from onnx import TensorProto, defs

from act_rewrite.model.opsets import schema
from act_rewrite.model.types import type_name

InputTypes: TypeAlias = tuple[frozenset[int] | None, ...]
"""None stands for an input that is left out."""

_BROADCASTS_FROM = {"Max": 8, "Min": 8} | dict.fromkeys(
    ("Add", "Sub", "Mul", "Div", "Pow", "Greater", "Less", "Equal", "And", "Or"), 7
)


class Refusal(Exception):
    """Something cannot be written as asked. The message is the reason that the report gives."""

    def __init__(self, reason: str, next_step: str | None = None) -> None:
        super().__init__(reason)
        self.next_step = next_step


def too_old(reason: str, needed: int) -> Refusal:
    return Refusal(reason, f"Export or convert the model at opset {needed} or later.")


def require_legal(op: str, opset: int, inputs: InputTypes, attributes: tuple[str, ...]) -> None:
    if "." in op or not (reason := _why_illegal(op, opset, inputs, attributes)):
        return
    later = range(opset + 1, defs.onnx_opset_version() + 1)
    needed = next((each for each in later if not _why_illegal(op, each, inputs, attributes)), None)
    if needed is None:
        raise Refusal(reason if schema(op, opset) else f"ONNX has no {op}")
    if not schema(op, opset):
        reason = f"{op} needs opset {needed} and the model has {opset}"
    raise too_old(reason, needed)


def result_types(
    op: str, opset: int, inputs: InputTypes, attributes: Mapping[str, Any], index: int
) -> frozenset[int]:
    if op == "Cast":
        return frozenset({attributes["to"]})
    if op == "Constant":
        return frozenset({TensorProto.FLOAT})
    return _result_types(op, opset, inputs, index)


@lru_cache(maxsize=1024)
def peers(op: str, opset: int, count: int, index: int) -> tuple[int, ...]:
    """The positions of the inputs that must have the type of the one at `index`."""
    if (definition := schema(op, opset)) is None:
        return tuple(range(count))
    own = _formal(definition.inputs, index).type_str
    return tuple(each for each in range(count) if _formal(definition.inputs, each).type_str == own)


@lru_cache(maxsize=4096)
def _why_illegal(op: str, opset: int, inputs: InputTypes, attributes: tuple[str, ...]) -> str | None:
    if (definition := schema(op, opset)) is None:
        return f"there is no {op}"
    if opset < _BROADCASTS_FROM.get(op, 0):
        return f"{op} cannot broadcast below opset {_BROADCASTS_FROM[op]} and the model has {opset}"
    if not definition.min_input <= len(inputs) <= definition.max_input:
        return f"{op} does not take {len(inputs)} inputs at opset {opset}"
    for name in attributes:
        if name not in definition.attributes:
            return f"{op} has no attribute {name} at opset {opset}"
    for index, types in enumerate(inputs):
        for each in sorted(types or ()):
            if each not in _allowed(_formal(definition.inputs, index)):
                return f"{op} does not take {type_name(each)} at opset {opset}"
    return None


@lru_cache(maxsize=4096)
def _result_types(op: str, opset: int, inputs: InputTypes, index: int) -> frozenset[int]:
    if op == "DequantizeLinear":
        return inputs[1] or frozenset()
    if (definition := schema(op, opset)) is None:
        return inputs[0] or frozenset()
    formal = _formal(definition.outputs, index)
    for position, types in enumerate(inputs):
        if types and _formal(definition.inputs, position).type_str == formal.type_str:
            return types
    if op == "QuantizeLinear":
        return frozenset({TensorProto.UINT8})
    return _allowed(formal) if len(formal.types) == 1 else frozenset()


def _formal(formals: Sequence[Any], index: int) -> Any:
    """The last one stands for any number."""
    return formals[min(index, len(formals) - 1)]


def _allowed(formal: Any) -> frozenset[int]:
    named = TensorProto.DataType.items()
    return frozenset(number for name, number in named if f"tensor({name.lower()})" in formal.types)
