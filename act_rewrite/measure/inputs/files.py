"""Read samples from the files that people have."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from act_rewrite.errors import FileError
from act_rewrite.measure.inputs.samples import Samples
from act_rewrite.measure.inputs.spec import Input, Sample, spell_shape
from act_rewrite.measure.spool import Spool

MAX_BYTES = 8 << 30

_Arrays = Mapping[str | int, Any]
"""Arrays by the name of their input or, where the file gives no names, by its position."""

_LATER_SAMPLE = re.compile(r"(.*)@(\d+)", re.DOTALL)
_UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    RecursionError,
    MemoryError,
    NotImplementedError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
)


def read_samples(path: Path, inputs: Sequence[Input], limit: int | None) -> Samples:
    unused: set[str] = set()

    def fitted() -> Iterator[Sample]:
        for file in _files(path):
            with _reading(file):
                for arrays in _read(file, {each.name for each in inputs}):
                    yield _fit(file, arrays, inputs, unused)

    if not (items := Spool(islice(fitted(), limit))):
        raise FileError(
            f"{path} holds no samples: no .npz, .npy or .json file, and no test_data_set_N folder."
        )
    return Samples(items, path, frozenset(unused))


def sample_files(path: Path) -> list[Path]:
    """Every file that `read_samples` may open."""
    return [file for each in _files(path) for file in (each.glob("*.pb") if each.is_dir() else [each])]


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot read {file}: {error.strerror or error}.") from error
    except _UNREADABLE as error:
        pickled = "pickle" in str(error).lower()
        cause = "it holds pickled objects, which are never loaded. Save plain arrays" if pickled else error
        raise FileError(f"Cannot read inputs from {file}: {cause}.") from error


def _files(path: Path) -> list[Path]:
    if not path.is_dir() or any(path.glob("input_*.pb")):
        return [path]
    wanted = (
        each
        for each in path.glob("[!.]*")
        if each.suffix.lower() in (".npz", ".npy", ".json") or each.name.startswith("test_data_set_")
    )
    files = sorted(wanted, key=_in_counting_order)
    arrays = [each for each in files if each.suffix.lower() != ".json"]
    return arrays or files  # JSON beside arrays is metadata


def _in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), path.name)


def _read(file: Path, names: set[str]) -> Iterator[_Arrays]:
    if file.is_dir():
        parts = sorted(file.glob("input_*.pb"), key=_in_counting_order)
        tensors = [TensorProto.FromString(each.read_bytes()) for each in parts]
        if any(each.data_location == TensorProto.EXTERNAL for each in tensors):
            raise ValueError("a tensor keeps its data in another file")
        yield {
            each.name if each.name in names else n: numpy_helper.to_array(each)
            for n, each in enumerate(tensors)
        }
    elif file.suffix.lower() == ".json":
        document = json.loads(file.read_bytes())
        for sample in document if isinstance(document, list) else [document]:
            if not isinstance(sample, dict):
                raise ValueError(
                    "it should be an object of input names and nested lists, or a list of such objects"
                )
            yield sample
    else:
        with file.open("rb") as stream:
            if not stream.peek(2).startswith((b"PK", b"\x93N")):
                raise ValueError("it is not a .npz or .npy file")
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                yield {0: loaded}
            else:
                yield from _split_npz(loaded, names)


def _split_npz(archive: Any, names: set[str]) -> Iterator[_Arrays]:
    if sum(each.file_size for each in archive.zip.infolist()) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
    keys: dict[int, dict[str | int, str]] = {0: {}}
    for key in archive.files:
        later = None if key in names else _LATER_SAMPLE.fullmatch(key)
        keys.setdefault(int(later[2]) if later else 0, {})[later[1] if later else key] = key
    if archive.files == ["arr_0"] and "arr_0" not in names:
        keys = {0: {0: "arr_0"}}  # np.savez(file, array)
    for number in sorted(keys):
        # An array that the model has no input for is not read, so it may hold anything.
        yield {
            name: archive[key] if name in names or name == 0 else None for name, key in keys[number].items()
        }


def _fit(file: Path, arrays: _Arrays, inputs: Sequence[Input], unused: set[str]) -> Sample:
    required = [each.name for each in inputs if not each.has_default]
    by_position = dict(enumerate(required))
    named = {
        by_position.get(key, f"#{key}") if isinstance(key, int) else key: value
        for key, value in arrays.items()
    }
    if missing := [name for name in required if name not in named]:
        holds = (
            ", ".join(key if isinstance(key, str) else "an unnamed array" for key in list(arrays)[:8])
            or "nothing"
        )
        raise FileError(f"{file} lacks the input {', '.join(map(repr, missing[:8]))}. It holds {holds}.")
    unused.update(named.keys() - {each.name for each in inputs})
    return {
        each.name: [convert(item, each, file) for item in named[each.name]]
        if each.is_sequence
        else convert(named[each.name], each, file)
        for each in inputs
        if each.name in named
    }


def convert(value: Any, wanted: Input, origin: object) -> NDArray[Any]:
    """`value` in the input's type, as long as nothing but rounding is lost."""
    about = f"{origin}: input '{wanted.name}'"
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FileError(f"{about} has rows of unequal length.") from error
    if not wanted.accepts(array.shape):
        declared = spell_shape(wanted.shape or ())
        raise FileError(f"{about} has the shape {spell_shape(array.shape)}, and the model takes {declared}.")
    if wanted.dtype == object and array.dtype.kind in "OUS":
        return array.astype(str).astype(object)
    if wanted.dtype == object or array.dtype.kind in "OUScmM" or array.dtype.names:
        held = {"U": "text", "S": "text", "O": "a null or an object"}.get(array.dtype.kind, array.dtype.name)
        takes = "text" if wanted.dtype == object else wanted.dtype.name
        raise FileError(f"{about} holds {held}, and the model takes {takes}.")
    with np.errstate(all="ignore"):
        converted = np.array(array, wanted.dtype, order="C")
        kept = np.isfinite(converted) == np.isfinite(array) if wanted.is_float else converted == array
    if not kept.all():
        raise FileError(
            f"{about} holds {array[~kept].flat[0]}, which does not fit the model's {wanted.dtype.name}."
        )
    return converted
