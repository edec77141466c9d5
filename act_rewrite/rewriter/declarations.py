"""Once a model has standard ops only, every tool infers its shapes, and holds its value_info to that."""

from collections.abc import Collection
from typing import NamedTuple

from onnx import ModelProto

from act_rewrite.model.walk import bodies


class Tidied(NamedTuple):
    """How many entries of value_info were changed."""

    dropped: int = 0
    unnamed: int = 0


def tidy(model: ModelProto, untrue: Collection[tuple[int, str]], *, unname: bool) -> Tidied:
    """Drop the `untrue` entries, which go by scope number and name, and take the names off inner sizes.

    ONNX's checker refuses the first kind. tract refuses a name where it has inferred a number.
    """
    dropped = unnamed = 0
    for number, body in enumerate(bodies(model)):
        for index in reversed(range(len(body.value_info))):
            entry = body.value_info[index]
            if (number, entry.name) in untrue:
                del body.value_info[index]
                dropped += 1
            elif unname and (named := [dim for dim in entry.type.tensor_type.shape.dim if dim.dim_param]):
                for dim in named:
                    dim.ClearField("dim_param")
                unnamed += 1
    return Tidied(dropped, unnamed)
