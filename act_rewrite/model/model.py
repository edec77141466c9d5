"""A model in memory: its graph, and where on disk its weights lie."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from act_rewrite.model.walk import tensors
from act_rewrite.model.weights import EMBEDDED, LARGE, Source, Span, declared_size, external_entries, point_at

_NUMBERS = {
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64),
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

    def copy(self) -> Self:
        """A model that shares these weights and may be edited."""
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto)

    def span(self, tensor: TensorProto) -> Span | None:
        """Where a tensor's data lies, unless it is in memory."""
        if not (entries := external_entries(tensor)):
            return None
        length = int(entries.get("length") or 0) or declared_size(tensor) or 0
        return Span(self.sources[entries["location"]], int(entries.get("offset") or 0), length)

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        if (span := self.span(tensor)) is not None:
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=span.read())
        return numpy_helper.to_array(tensor)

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
        folder = Path(os.path.commonpath([file.parent for file in self.files]))
        proto = self.copy().proto
        for tensor in tensors(proto):
            if (span := self.span(tensor)) is None:
                continue
            if span.length < LARGE:
                del tensor.external_data[:]
                tensor.ClearField("data_location")
                tensor.raw_data = span.read()
            else:
                point_at(tensor, span.source.path.relative_to(folder).as_posix(), span.offset, span.length)
        return proto, folder
