"""Write small files safely, and keep outputs off inputs."""

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from act_rewrite.errors import FileError, UsageError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of the system as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. A device or a pipe is written directly."""
    with writing(path):
        if is_special(path):
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(prefix=".act-rewrite-", dir=target.parent) as folder:
            with (unfinished := Path(folder, target.name)).open("wb") as file:
                yield file
            unfinished.replace(target)


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse a path that cannot be written, or that is one of `inputs` by any link or spelling."""
    with writing(path):
        if path.is_dir():
            raise FileError(f"Cannot write {path}: it is a folder. Name a file.")
        if not path.parent.is_dir():
            raise FileError(f"Cannot write {path}: the folder {path.parent} does not exist.")
        if target := _status(path):
            for each in inputs:
                if (source := _status(each)) and os.path.samestat(source, target):
                    raise UsageError(f"Writing {path} would overwrite the input {each}. Choose another path.")
        if not is_special(path) and not os.access(path.parent, os.W_OK):
            raise FileError(f"Cannot write {path}: its folder is read-only. Name a path in another folder.")


def is_special(path: Path) -> bool:
    """Whether something other than a regular file is at `path`."""
    return (status := _status(path)) is not None and not stat.S_ISREG(status.st_mode)


def _status(path: Path) -> os.stat_result | None:
    """One look at a path. Between two, another run could have replaced the file."""
    try:
        return path.stat()
    except FileNotFoundError:
        return None
