"""Masks as float32 addends to attention's logits. They broadcast against [batch, head, query, key]."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from act_rewrite.builder import Builder, Refusal, Size, Value

LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Extent:
    """The sizes of one attention."""

    batch: Size
    queries: Size
    keys: Size
    """Those of this step."""
    past: Size

    @property
    def total(self) -> Size:
        return self.past + self.keys


def extent_of(op: Builder, q: Value, k: Value, past: Value | None, mask: Value | None) -> Extent:
    """Layers with one mask share their sizes, and so all that is built from those.

    Positions are on the second axis of `q` and `k`, and on the last but one of `past`.
    """
    return Extent(
        batch=op.size(q, 0, shared_by=("batch", mask)),
        queries=op.size(q, 1, shared_by=("step", mask)),
        keys=op.size(k, 1, shared_by=("step", mask)),
        past=op.size(past, -2, shared_by=("past", mask)) if past else 0,
    )


def per_row(op: Builder, counts: Value) -> Value:
    return op.Reshape(counts.cast(TensorProto.INT64), [-1, 1, 1, 1])


def addend(op: Builder, hidden: Value, value: float, otherwise: Value | None = None) -> Value:
    return op.Where(hidden, op.constant(value, TensorProto.FLOAT), otherwise or 0.0)


def mask_for(op: Builder, extent: Extent, mask: Value | None, value: float, *, causal: bool) -> Value | None:
    """Padding lowers a logit by `value`, and the future is out of reach altogether."""
    is_padding = mask and _padding(op, extent, mask)
    padding = is_padding and addend(op, is_padding, value)
    if not causal or extent.queries == 1:
        return padding
    rows = op.Unsqueeze(op.count(extent.queries), [1])
    is_future = op.count(extent.total) > rows + extent.past
    if extent.keys != extent.queries:
        is_future &= rows < extent.queries - 1  # the kernel lets the last query see every key
    return addend(op, is_future, LOWEST, padding)


def _padding(op: Builder, extent: Extent, mask: Value) -> Value | None:
    if mask.rank == 1:
        return _outside_ranges(op, extent, mask)
    if mask.rank == 2:
        return None if mask.fixed(1) == 1 else op.Unsqueeze(mask < 1, [1, 2])
    if mask.rank == 3:
        return op.Unsqueeze(mask < 1, [1])
    if mask.rank == 4:  # for the longest sequence, as Megatron's is
        return op.Slice(mask, [extent.past, 0], [extent.total, extent.total], [2, 3]) < 1
    raise Refusal(f"its mask has {mask.rank} axes")


def _outside_ranges(op: Builder, extent: Extent, mask: Value) -> Value:
    """The mask has each row's end. If it is twice as long as the batch, each row's start follows."""

    keys, batch = op.count(extent.total), extent.batch
    length = op.size(mask, 0, shared_by=("batch", mask))
    if length == batch:
        return keys > per_row(op, mask) - 1
    ends = op.Slice(mask, [0], [batch], [0])
    starts = op.Slice(op.Concat(mask, mask, axis=0), [batch], [2 * batch], [0])
    has_starts = op.Equal(op.vector([length]), 2 * batch).cast(TensorProto.INT64)
    return (keys > per_row(op, ends) - 1) | (keys < per_row(op, starts) * has_starts)
