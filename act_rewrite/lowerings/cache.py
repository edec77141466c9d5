"""GroupQueryAttention's cache, in which each row of the batch has a length of its own."""

from dataclasses import dataclass

from onnx import TensorProto

from act_rewrite.builder import Builder, Size, Value
from act_rewrite.lowerings.heads import heads_first
from act_rewrite.lowerings.masks import Extent, per_row


@dataclass(frozen=True)
class Slots:
    """Where a step's keys go. What is given for each row has the shape [batch, 1, 1, 1]."""

    extent: Extent
    total: Value
    """The longest row's length after the step."""
    capacity: Size
    """The length of the present cache. A past that is longer than `total` is a buffer of fixed size."""
    lengths: Value
    """For each row, how many keys are valid after the step."""
    first_query: Value
    first_key: Value
    """For each row, the position of the step's first query, and of its first key."""
    added: Size
    """How many keys enter each row."""


def slots_for(op: Builder, extent: Extent, last: Value, total: Value, valid: Value | None) -> Slots:
    """`last` is each row's last position, and `valid` how many of its queries are not padding."""

    def start_of(count: Size) -> Value:
        return op.Where(lengths > count, lengths - count, 0)

    lengths, total = per_row(op, last) + 1, op.Reshape(total.cast(TensorProto.INT64), []).shaped(())
    queries, keys = (per_row(op, valid),) * 2 if valid else (extent.queries, extent.keys)
    capacity = extent.keys if extent.past == 0 else op.Where(total > extent.past, total, extent.past)
    return Slots(extent, total, capacity, lengths, start_of(queries), start_of(keys), keys)


def present(op: Builder, slots: Slots, past: Value | None, new: Value) -> Value:
    """Each row's valid past, then its new keys, then zeros. `new` is [batch, position, head, channel].

    It is one Gather from the vectors of past and new, with indices that all layers share.
    """
    if past is None or slots.extent.past == 0:
        return heads_first(op, new)
    size = op.size(new, 3)
    zeros = op.filled(0, [1, size], new)
    vectors = op.Concat(zeros, op.Reshape(past, [-1, size]), op.Reshape(new, [-1, size]), axis=0)
    cache = op.Gather(vectors, _sources(op, slots, op.size(new, 2)))
    return cache.shaped((new.dim(0), new.dim(2), None, new.dim(3)))


def _sources(op: Builder, slots: Slots, count: Size) -> Value:
    """For each [row, head, slot], which vector it holds: 0 is zeros, then come the past, then the new."""
    extent = slots.extent
    row, head = op.Reshape(op.count(extent.batch), [-1, 1, 1]), op.Reshape(op.count(count), [-1, 1])
    slot = op.count(slots.capacity)
    step = slot - op.Reshape(slots.first_key, [-1, 1, 1])
    added = op.Reshape(slots.added, [-1, 1, 1]) if isinstance(slots.added, Value) else slots.added

    from_past = (row * count + head) * extent.past + (slot + 1)
    from_new = (row * extent.keys + step) * count + (head + (extent.batch * count * extent.past + 1))
    return op.Where(step < 0, from_past, op.Where(step < added, from_new, 0))
