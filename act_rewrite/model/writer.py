"""Write a model as a small graph plus copies of byte ranges."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from onnx import TensorProto

from act_rewrite.errors import FileError
from act_rewrite.model import wire
from act_rewrite.model.model import Model
from act_rewrite.model.walk import tensors
from act_rewrite.model.weights import EMBEDDED, Span, external_entries, point_at
from act_rewrite.progress import Progress, silent

_PROTOBUF_LIMIT = 2**31 - 1
_CHUNK = 1 << 20
_FLUSH_EVERY = 32 << 20


def data_path(path: Path) -> Path:
    """Where the external weights of the model at `path` go."""
    return path.with_name(f"{path.name}.data")


def write_model(model: Model, path: Path, progress: Progress = silent) -> None:
    """Write `model` to disk, self-contained. Weights stay embedded or external, as they were."""
    if model.has_external_data:
        model = model.copy()
        if data := _gather_external_data(model, data_path(path).name):
            _write(data, data_path(path), progress)

    graph = model.proto.SerializeToString(deterministic=True)
    marker = EMBEDDED.encode()

    def restore(start: int, end: int) -> Span | None:
        entries = external_entries(TensorProto.FromString(graph[start:end]))
        return model.embedded[int(entries["offset"])] if entries.get("location") == EMBEDDED else None

    pieces = wire.swap_tensors(graph, lambda start, end: graph.find(marker, start, end) >= 0, restore)
    if sum(map(len, pieces)) > _PROTOBUF_LIMIT:
        raise FileError(
            f"{path.name} would pass protobuf's 2 GB limit. Save {model.path} with external data."
        )
    _write(pieces, path, progress)


def _gather_external_data(model: Model, location: str) -> list[bytes | Span]:
    """Point the external tensors at one new file, and return its contents.

    Ranges that touch or overlap are copied as one, so shared bytes stay shared and dead bytes go.
    """
    external = [
        (span, tensor)
        for tensor in tensors(model.proto)
        if (span := model.span(tensor)) is not None and external_entries(tensor)["location"] != EMBEDDED
    ]
    pieces: list[bytes | Span] = []
    size = shift = 0
    run: Span | None = None
    for span, tensor in sorted(external, key=lambda pair: pair[0]):
        if run is not None and span.source == run.source and span.offset <= run.end:
            pieces[-1] = run = Span(run.source, run.offset, max(run.end, span.end) - run.offset)
        else:
            # Runtimes map large tensors in place, so whatever alignment they had is kept.
            padding = (span.offset - size) % (1 << 16 if span.length >= _CHUNK else 64)
            pieces += [bytes(padding), run := span]
            shift = size + padding - span.offset
        size = run.end + shift
        point_at(tensor, location, span.offset + shift, span.length)
    return pieces


def _write(pieces: Sequence[bytes | Span], path: Path, progress: Progress) -> None:
    total, flushed = sum(map(len, pieces)), 0
    chunk = memoryview(bytearray(_CHUNK))
    with path.open("wb") as target, ExitStack() as reading:
        source = None
        for piece in pieces:
            if isinstance(piece, bytes):
                target.write(piece)
                continue
            if piece.source != source:
                reading.close()
                file = reading.enter_context((source := piece.source).open())
            file.seek(piece.offset)
            remaining = piece.length
            while count := file.readinto(chunk[:remaining]):
                remaining -= target.write(chunk[:count])
                if (written := target.tell()) - flushed >= _FLUSH_EVERY:
                    _start_flushing(target.fileno(), flushed, written - flushed)
                    progress(f"Writing {path.name}", flushed := written, total)
        target.flush()
        os.fsync(target.fileno())


def _start_flushing(descriptor: int, offset: int, length: int) -> None:
    """Have the disk work during the copy. Dirty pages are written out by this advice, and stay cached."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)
