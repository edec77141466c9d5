"""Samples or outputs that wait on disk, so that memory does not grow with their number."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from act_rewrite.errors import CannotMeasure
from act_rewrite.runtimes.protocol import Values


class Spool:
    """Its file has no name, so that nothing is left of it however the process ends."""

    def __init__(self, items: Iterable[Values]) -> None:
        with needing_room():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._offsets: list[int] = []
        for item in items:
            with needing_room():
                self._offsets.append(self._file.tell())
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            del item  # before the next is made

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> Values:
        self._file.seek(self._offsets[number])
        item: Values = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[Values]:
        return (self[number] for number in range(len(self)))

    @property
    def bytes_each(self) -> int:
        return self._file.seek(0, 2) // len(self)


@contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotMeasure(
            "scratch",
            f"Samples, outputs and trial models cannot be kept in the temporary folder: {error.strerror}. "
            "Point TMPDIR at a larger disk, or pass fewer --samples.",
        ) from error


def _discard(file: BinaryIO) -> None:
    with suppress(OSError):  # closing tries again to write what did not fit
        file.close()
