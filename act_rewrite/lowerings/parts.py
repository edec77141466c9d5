"""Small pieces that several families need."""

from act_rewrite.builder import Builder, Value


def axes_from(x: Value, axis: int) -> list[int]:
    """`axis` and those after it, counted from the back."""
    return list(range(axis if axis < 0 else axis - x.rank, 0))


def mean_square(op: Builder, x: Value, axes: list[int]) -> Value:
    """With Pow where it may be used, since runtimes look for that when they fuse a norm."""
    return op.ReduceMean(x * x if op.is_avoided("Pow") else op.Pow(x, 2.0), axes)


def inverse_deviation(op: Builder, variance: Value, epsilon: float) -> Value:
    return 1.0 / op.Sqrt(variance + epsilon)


def together_from(op: Builder, name: str, x: Value, axis: int) -> Value:
    """Softmax or its kin over `axis` and all axes after it together, as it was before opset 13."""
    if axis == -1 or (x.shape and axis == x.rank - 1):
        return op.call(name, x, axis=-1)[0]
    rows = op.Flatten(x, axis=axis if axis >= 0 or x.shape is None else axis + x.rank)
    return op.Reshape(op.call(name, rows.shaped((None, None)), axis=-1)[0], op.Shape(x)).shaped(x.shape)


def channels_first(op: Builder, x: Value, rank: int) -> Value:
    return op.Transpose(x, perm=(0, rank - 1, *range(1, rank - 1)))


def channels_back(op: Builder, x: Value, rank: int) -> Value:
    return op.Transpose(x, perm=(0, *range(2, rank), 1))


def matrix_product(
    op: Builder,
    a: Value,
    b: Value,
    alpha: float,
    transposed: tuple[int, int],
    batch_transposed: tuple[int, int] = (0, 0),
) -> Value:
    """`batch_transposed` says that an operand's first axis belongs just before its last."""

    def arranged(x: Value, last_two: int, batch: int) -> Value:
        if not (last_two or batch) or x.rank < 2:
            return x
        order = [*range(1, x.rank - 1), 0, x.rank - 1] if batch else [*range(x.rank)]
        if last_two:
            order[-2:] = order[-1], order[-2]
        return op.Transpose(x, perm=tuple(order))

    a, b = map(arranged, (a, b), transposed, batch_transposed)
    return (a @ b) * alpha
