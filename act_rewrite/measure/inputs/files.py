"""Read samples from files of arrays."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from act_rewrite.errors import FileError
from act_rewrite.files import in_counting_order, reading
from act_rewrite.measure.inputs.arrays import Arrays, Fitter
from act_rewrite.measure.inputs.record import Record
from act_rewrite.measure.inputs.spec import Input
from act_rewrite.measure.inputs.stored import Stored

MAX_BYTES = 8 << 30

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


def read_records(path: Path, inputs: Sequence[Input], fitter: Fitter) -> Iterator[Record]:
    for file in _files(path):
        with _reading(file):
            for arrays in _read(file, {each.name for each in inputs}):
                yield from fitter.records(arrays, str(file), None if file == path else file.name)


def holds_arrays(folder: Path, names: Sequence[str]) -> bool:
    """JSON that names no input is metadata, as it may lie among images."""
    for file in _files(folder)[:1]:
        with _reading(file):
            return file.suffix.lower() != ".json" or any(name.encode() in file.read_bytes() for name in names)
    return False


def sample_files(path: Path) -> list[Path]:
    """Every file that `read_records` may open."""
    return [file for each in _files(path) for file in (each.glob("*.pb") if each.is_dir() else [each])]


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        with reading(file):
            yield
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
    files = sorted(wanted, key=in_counting_order)
    arrays = [each for each in files if each.suffix.lower() != ".json"]
    return arrays or files  # JSON beside arrays is metadata


def _read(file: Path, names: set[str]) -> Iterator[Arrays]:
    if file.is_dir():
        parts = sorted(file.glob("input_*.pb"), key=in_counting_order)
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
            if stream.peek(2).startswith(b"\x93N"):
                yield {0: Stored(stream)}
            elif stream.peek(2).startswith(b"PK"):
                yield from _split_npz(zipfile.ZipFile(stream), names)
            else:
                raise ValueError("it is not a .npz, .npy, .json, .txt, .jsonl, .py or image file")


def _split_npz(archive: zipfile.ZipFile, names: set[str]) -> Iterator[Arrays]:
    if sum(each.file_size for each in archive.infolist()) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
    members: dict[int, dict[str | int, str]] = {0: {}}
    for member in archive.namelist():
        key = member.removesuffix(".npy")
        later = None if key in names else _LATER_SAMPLE.fullmatch(key)
        members.setdefault(int(later[2]) if later else 0, {})[later[1] if later else key] = member
    if archive.namelist() == ["arr_0.npy"] and "arr_0" not in names:
        members = {0: {0: "arr_0.npy"}}  # np.savez(file, array)
    for number in sorted(members):
        yield {
            name: Stored(archive.open(member)) if member.endswith(".npy") or name in names else None
            for name, member in members[number].items()
        }
