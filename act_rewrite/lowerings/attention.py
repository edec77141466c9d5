"""Attention in which each head has its own keys and values, and the cache grows by concatenation."""

from typing import Any

from act_rewrite.builder import Builder, Refusal, Value
from act_rewrite.lowerings.heads import heads_first, join_heads, logits, split_heads
from act_rewrite.lowerings.lowering import Results, lowers
from act_rewrite.lowerings.masks import extent_of, mask_for
from act_rewrite.lowerings.rotary import computed, rotate

_MASKED = -10000.0


@lowers(
    "Attention",
    "float[2,3,8] float[8,24] float[24] int32[2]=2 num_heads=2",
    roles={"mask": "mask", "past": "cache"},
)
def attention(
    op: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attributes: Any,
) -> Results:
    """One MatMul for queries, keys and values, then MatMul, the mask, Softmax and MatMul."""
    if past_sequence_length:
        raise shared_buffer()
    packed = (x @ weights + bias).shaped((x.dim(0), x.dim(1), weights.dim(1)))
    return self_attention(op, packed, mask, past, attention_bias, **attributes)


def self_attention(
    op: Builder,
    packed: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **others: Any,
) -> Results:
    """`packed` has queries, keys and values side by side, and a cache has keys and values stacked."""
    for name in others:
        raise Refusal(f"its attribute {name} is not handled")
    if past_present_share_buffer:
        raise shared_buffer()
    q, k, v = (
        split_heads(op, each, num_heads) for each in op.call("Split", packed, qkv_hidden_sizes or 3, axis=2)
    )
    extent = extent_of(op, packed, packed, past, mask)
    if do_rotary:
        if not (size := q.fixed(3)):
            raise Refusal("the size of its heads is not known", "Declare the shape of its weights.")
        angles = computed(op, op.count(extent.queries) + extent.past, (rotary_embedding_dim or size) // 2, q)
        q, k = (rotate(op, each, angles, size, interleaved=0) for each in (q, k))

    k = _after(op, past and op.Gather(past, 0), heads_first(op, k))
    v = _after(op, past and op.Gather(past, 1), heads_first(op, v))
    addend = mask_for(op, extent, mask, mask_filter_value, causal=bool(unidirectional))
    y, _ = _attend(op, heads_first(op, q), k, v, scale, addend, attention_bias)
    return y, op.Concat(op.Unsqueeze(k, [0]), op.Unsqueeze(v, [0]), axis=0)


@lowers(
    "MultiHeadAttention",
    "float[2,3,8] float[2,5,8] float[2,5,8] float[24] int32[2,5]=1 num_heads=2",
    roles={"mask": "mask", "past_key": "cache", "past_value": "cache"},
)
def multi_head_attention(
    op: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
) -> Results:
    """MatMul, the mask, Softmax and MatMul, on inputs that are separate, packed or already in heads."""
    if past_sequence_length or cache_indirection:
        raise shared_buffer()
    q, k, v = _unpacked(op, query, key, value, num_heads)
    if bias:
        width = num_heads * (q.fixed(3) or op.size(q, 3))
        starts, ends = (0, width, 2 * width), (width, 2 * width, op.size(bias, 0))
        parts = (op.Slice(bias, [start], [end], [0]) for start, end in zip(starts, ends, strict=True))
        for_q, for_k, for_v = (op.Reshape(each, [num_heads, -1]) for each in parts)
        q = (q + for_q).shaped(q.shape)
        if not (key and key.rank == 4):  # keys and values that come in heads have had theirs
            k, v = (k + for_k).shaped(k.shape), (v + for_v).shaped(v.shape)

    addend = mask_for(
        op, extent_of(op, q, k, past_key, mask), mask, mask_filter_value, causal=bool(unidirectional)
    )
    k, v = _after(op, past_key, heads_first(op, k)), _after(op, past_value, heads_first(op, v))
    y, scores = _attend(op, heads_first(op, q), k, v, scale, addend, attention_bias)
    return y, k, v, scores.cast_like(query)


def shared_buffer() -> Refusal:
    return Refusal(
        "it writes its cache in place, into a buffer that past and present share",
        "Export the model with a cache that grows, without past_present_share_buffer.",
    )


def _unpacked(op: Builder, query: Value, key: Value | None, value: Value | None, count: int) -> list[Value]:
    if key is None:
        return [op.Gather(query, index, axis=3) for index in range(3)]
    q = split_heads(op, query, count)
    if value is None:
        return [q, *(op.Gather(key, index, axis=3) for index in range(2))]
    if key.rank == 4:
        return [q, heads_first(op, key), heads_first(op, value)]
    return [q, split_heads(op, key, count), split_heads(op, value, count)]


def _after(op: Builder, past: Value | None, new: Value) -> Value:
    if past is None:
        return new
    return op.Concat(past, new, axis=2).shaped((new.dim(0), new.dim(1), None, new.dim(3)))


def _attend(
    op: Builder, q: Value, k: Value, v: Value, scale: float, mask: Value | None, bias: Value | None
) -> tuple[Value, Value]:
    """The result, and the logits with their mask."""
    scores = logits(op, q, k, scale) + (bias.wide() + mask if bias else mask)
    scores = scores.shaped((q.dim(0), q.dim(1), q.dim(2), k.dim(2)))
    y = op.Softmax(scores, axis=3).cast_like(v) @ v
    return join_heads(op, y.shaped((q.dim(0), q.dim(1), q.dim(2), v.dim(3)))), scores
