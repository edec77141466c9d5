"""Write small files safely, and keep outputs off inputs."""

import os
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
        if path.exists() and not path.is_file():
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
        is_special = path.exists() and not path.is_file()
        if not is_special and not os.access(path.parent, os.W_OK):
            raise FileError(f"Cannot write {path}: its folder is read-only. Name a path in another folder.")
        for each in inputs if path.exists() else ():
            if each.exists() and path.samefile(each):
                raise UsageError(f"Writing {path} would overwrite the input {each}. Choose another path.")
