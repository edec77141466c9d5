"""How older opsets spell the ops whose operands or meaning have changed. Nothing else knows that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from act_rewrite.builder.values import Result, Size, Value

if TYPE_CHECKING:
    from act_rewrite.builder.builder import Builder

_Results: TypeAlias = Sequence[Value]

_NEGATIVE_AXES_FROM = 11
_AXES_ARE_AN_INPUT_FROM = {"ReduceSum": 13, "ReduceMax": 18, "ReduceMean": 18, "Squeeze": 13, "Unsqueeze": 13}


def _axis(op: Builder, x: Value, axis: int, added: int = 0) -> int:
    """Where the rank is not known, a negative axis stays. Runtimes took those before the standard did."""
    if axis < 0 and op.opset < _NEGATIVE_AXES_FROM and x.shape is not None:
        return axis + x.rank + added
    return axis


def _with_axes(op: Builder, name: str, x: Value, axes: Sequence[int], **attributes: Any) -> _Results:
    if op.opset >= _AXES_ARE_AN_INPUT_FROM[name]:
        return op.node(name, x, axes, **attributes)
    added = len(axes) if name == "Unsqueeze" else 0
    return op.node(name, x, axes=tuple(_axis(op, x, each, added) for each in axes), **attributes)


def _concat(op: Builder, name: str, *parts: Value, axis: int) -> _Results:
    return op.node(name, *parts, axis=_axis(op, parts[0], axis))


def _split(op: Builder, name: str, x: Value, sizes: int | Sequence[int], *, axis: int) -> _Results:
    """`sizes` are those of the parts, or how many equal parts there are."""
    axis = _axis(op, x, axis)
    if isinstance(sizes, int):
        return op.node(name, x, outputs=sizes, axis=axis, num_outputs=sizes if op.opset >= 18 else None)
    if op.opset >= 13:
        return op.node(name, x, sizes, outputs=len(sizes), axis=axis)
    return op.node(name, x, outputs=len(sizes), axis=axis, split=tuple(sizes))


def _slice(
    op: Builder, name: str, x: Value, starts: Sequence[Size], ends: Sequence[Size], axes: Sequence[int]
) -> _Results:
    axes = tuple(_axis(op, x, each) for each in axes)
    if op.opset < 10 and all(isinstance(each, int) for each in (*starts, *ends)):
        return op.node(name, x, starts=tuple(starts), ends=tuple(ends), axes=axes)
    return op.node(name, x, starts, ends, axes)


def _clip(op: Builder, name: str, x: Value, low: float | None, high: float | None) -> _Results:
    if op.opset >= 11:
        return op.node(name, x, low, high)
    return op.node(name, x, min=low, max=high)


def _gemm(op: Builder, name: str, a: Value, b: Value, c: Value | None = None, **attributes: Any) -> _Results:
    if c is None and op.opset < 11:
        c = op.constant(0, a)
    return op.node(name, a, b, c, **attributes)


def _softmax(op: Builder, name: str, x: Value, *, axis: int) -> _Results:
    """Below opset 13, all axes from `axis` on are normalised together."""
    if op.opset >= 13 or axis == -1 or axis == x.rank - 1:
        return op.node(name, x, axis=_axis(op, x, axis))
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    (moved,) = op.node(name, op.Transpose(x, perm=tuple(order)), axis=x.rank - 1)
    return [op.Transpose(moved, perm=tuple(order))]


def _transpose(op: Builder, name: str, x: Value, *, perm: tuple[int, ...]) -> _Results:
    """One Transpose of another is one Transpose, or none."""
    if isinstance(x, Result) and x.step.op == name and (source := x.step.inputs[0]):
        return op.call(name, source, perm=tuple(x.step.attributes["perm"][axis] for axis in perm))
    return [x] if perm == tuple(sorted(perm)) else op.node(name, x, perm=perm)


def _grid_sample(op: Builder, name: str, x: Value, grid: Value, *, mode: str, **attributes: Any) -> _Results:
    if op.opset < 20:
        mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return op.node(name, x, grid, mode=mode, **attributes)


def _quantisation(op: Builder, name: str, *operands: Value | None, axis: int | None = None) -> _Results:
    """With one scale, the axis means nothing, and opsets before 13 have none."""
    scale = operands[1]
    return op.node(name, *operands, axis=None if scale and scale.shape in ((), (1,)) else axis)


DIALECTS: dict[str, Callable[..., _Results]] = {
    **dict.fromkeys(_AXES_ARE_AN_INPUT_FROM, _with_axes),
    "Clip": _clip,
    "Concat": _concat,
    "DequantizeLinear": _quantisation,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "QuantizeLinear": _quantisation,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}
