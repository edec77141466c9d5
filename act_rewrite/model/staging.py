"""Put a model at its path whole, or not at all."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from act_rewrite.errors import FileError
from act_rewrite.files import check_destination, is_special, writing
from act_rewrite.model.model import Model
from act_rewrite.model.writer import data_path, write_model
from act_rewrite.progress import Progress

_PREFIX = ".act-rewrite-staging-"


def check_output(model: Model, output: Path, inputs: Iterable[Path]) -> list[Path]:
    """The files that saving `model` as `output` replaces, once it is clear that it may."""
    check_destination(output, inputs)  # first, since a folder such as `.` has no name for a data file
    files = [output, data_path(output)] if model.has_external_data else [output]
    for file in files:
        check_destination(file, inputs)
        if is_special(file):
            raise FileError(
                f"Cannot write {file}: it is not a regular file. To save nothing, pass --dry-run."
            )
    return files


@contextmanager
def staged(model: Model, output: Path, progress: Progress) -> Iterator[Path]:
    """Write `model` under its final name in a hidden folder beside `output`, and remove that folder after.

    The folder is locked while it is in use, so one that is not locked was left by a killed run.
    """
    with ExitStack() as stack:
        with writing(output):
            with _locked(output.parent):
                _sweep(output.parent)
                folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=output.parent))
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                stack.enter_context(_locked(folder))
            write_model(model, folder / output.name, progress)
        yield folder / output.name


def publish(staged: Path, output: Path) -> None:
    """Move a staged model into place. The old model goes first, so that it never meets the new weights."""
    with writing(output), _locked(output.parent) as folder:
        if data_path(staged).exists():
            output.unlink(missing_ok=True)
            _sync(folder)
            data_path(staged).replace(data_path(output))
            _sync(folder)
        staged.replace(output)
        _sync(folder)


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(folder, wait=False) as lock:
            if lock is not None:
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[int | None]:
    """Lock a folder and give its descriptor, or None where folders have no locks (Windows, some mounts)."""
    if sys.platform == "win32":
        yield None
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except OSError:
            held = False
        yield descriptor if held else None
    finally:
        os.close(descriptor)


def _sync(folder: int | None) -> None:
    if folder is not None:
        os.fsync(folder)
