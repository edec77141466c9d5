"""An array in a .npy file or a .npz, of which a few rows can be read without the rest."""

import math
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray


class Stored:
    def __init__(self, stream: IO[bytes]) -> None:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_by_column, self.dtype = read_header(stream)
        self._stream, self._start = stream, stream.tell()

    @cached_property
    def whole(self) -> NDArray[Any]:
        self._stream.seek(0)
        return npy.read_array(self._stream, allow_pickle=False)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self._is_by_column or self.dtype.hasobject:
            return self.whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream.seek(self._start + start * row_bytes)
        if len(data := self._stream.read((stop - start) * row_bytes)) < (stop - start) * row_bytes:
            raise ValueError("it ends before its last row")
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


def loaded(value: Any) -> Any:
    return value.whole if isinstance(value, Stored) else value
