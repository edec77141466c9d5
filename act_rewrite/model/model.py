"""A model in memory: its graph, and where on disk its weights lie."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from act_rewrite.model.walk import tensors
from act_rewrite.model.weights import (
    ATTACHED,
    EMBEDDED,
    LARGE,
    Deferred,
    Source,
    Span,
    declared_size,
    external_entries,
    hold,
    point_at,
)

_NUMBERS = {
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16),
    *(TensorProto.INT32, TensorProto.INT64),
}


@dataclass(frozen=True, eq=False)
class Model:
    """Large embedded tensors appear in `proto` as external ones at the location `EMBEDDED`.

    Nothing changes `proto` once the model is handed on: an edit starts from `copy`.
    """

    proto: ModelProto
    path: Path
    sources: Mapping[str, Source]
    """The file behind each location."""
    embedded: Mapping[int, Span]
    """Each large embedded tensor as it was serialised, by the offset of its data."""
    attached: dict[str, Span | Deferred] = field(default_factory=dict)
    """The bytes of each large tensor that an edit added, by its location."""
    is_as_read: bool = False
    """Whether the file at `path` holds just this."""

    def copy(self) -> Self:
        """A model that shares these weights and may be edited."""
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return self.with_proto(proto)

    def with_proto(self, proto: ModelProto) -> Self:
        """Another graph over these weights."""
        return replace(self, proto=proto, attached=dict(self.attached), is_as_read=False)

    def attach(self, tensor: TensorProto, data: Span | Deferred) -> None:
        """Give a new tensor of this copy its bytes. Many bytes are not read until they are needed."""
        if len(data) < LARGE:
            hold(tensor, data.read())
        else:
            self.attached[location := f"{ATTACHED}{len(self.attached)}"] = data
            point_at(tensor, location, 0, len(data))

    def span(self, tensor: TensorProto) -> Span | Deferred | None:
        """Where a tensor's data lies, unless it is in memory."""
        if not (entries := external_entries(tensor)):
            return None
        if entries["location"] in self.attached:
            return self.attached[entries["location"]]
        length = int(entries.get("length") or 0) or declared_size(tensor) or 0
        return Span(self.sources[entries["location"]], int(entries.get("offset") or 0), length)

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        if (span := self.span(tensor)) is not None:
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=span.read())
        return numpy_helper.to_array(tensor)

    def raw(self, tensor: TensorProto) -> bytes:
        """A tensor's data as `raw_data` would hold it."""
        if (span := self.span(tensor)) is not None:
            return span.read()[: declared_size(tensor)]
        return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data

    def values(self, tensor: TensorProto, most: int) -> list[float]:
        """The numbers in a tensor. Empty if it has more than `most`, or is not sound."""
        if tensor.data_type not in _NUMBERS or math.prod(tensor.dims) > most:
            return []
        try:
            return list(self.array(tensor).astype(float).ravel().tolist())
        except ValueError:
            return []  # its data does not fit its shape

    def ints(self, tensor: TensorProto) -> list[int]:
        """The values of a small integer tensor, such as a list of axes. Empty for any other tensor."""
        is_integer = tensor.data_type in (TensorProto.INT32, TensorProto.INT64)
        return [int(each) for each in self.values(tensor, 64)] if is_integer else []

    @property
    def files(self) -> list[Path]:
        return [source.path for source in self.sources.values()]

    @property
    def has_external_data(self) -> bool:
        return any(location != EMBEDDED for location in self.sources)

    def for_runtime(self) -> tuple[ModelProto, Path]:
        """The graph with each large tensor pointing at where it lies, and the folder that it points from."""
        others = (each.source.path for each in self.attached.values() if isinstance(each, Span))
        folder = Path(os.path.commonpath([file.parent for file in (*self.files, *others)]))
        proto = self.copy().proto
        for tensor in tensors(proto):
            if (span := self.span(tensor)) is None:
                continue
            if isinstance(span, Deferred) or span.length < LARGE:
                hold(tensor, span.read())
            else:
                point_at(tensor, span.source.path.relative_to(folder).as_posix(), span.offset, span.length)
        return proto, folder
