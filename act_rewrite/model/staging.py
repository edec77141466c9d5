"""Put a model at its path whole, or not at all."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from act_rewrite.errors import FileError
from act_rewrite.files import is_stream, keep_mode, writing
from act_rewrite.model.model import Model
from act_rewrite.model.writer import data_path, write_model
from act_rewrite.progress import Progress

_PREFIX = ".act-rewrite-staging-"


def output_files(model: Model, output: Path) -> list[Path]:
    """The files that saving `model` as `output` replaces."""
    if output.is_dir():
        raise FileError(f"Cannot write {output}: it is a folder. Name a file, or end the path with {os.sep}.")
    files = [output]
    if model.has_external_data:
        files.append(data := data_path(_target(output)))
        beside_link = output.with_name(data.name)
        if os.path.lexists(beside_link) and os.path.realpath(beside_link) != os.path.realpath(data):
            raise FileError(
                f"Cannot write through the link {output}: {beside_link} would be taken for its weights."
            )
    if stream := next(filter(is_stream, files), None):
        raise FileError(f"Cannot write {stream}: it is not a regular file. To save nothing, pass --dry-run.")
    return files


@contextmanager
def folder_made(folder: Path) -> Iterator[None]:
    """A folder that is new goes again if an error leaves it empty."""
    is_new = not folder.is_dir()
    with writing(folder):
        folder.mkdir(exist_ok=True)
    try:
        yield
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise


@contextmanager
def staged(model: Model, output: Path, progress: Progress) -> Iterator[Path]:
    """Write `model` under its final name in a hidden folder beside `output`."""
    target = _target(output)
    with staging_folder(target.parent, output) as folder:
        with writing(output):
            write_model(model, folder / target.name, progress)
        yield folder / target.name


@contextmanager
def staging_folder(parent: Path, output: Path) -> Iterator[Path]:
    """It is locked until it is removed, so one that is not locked was left by a killed run."""
    with ExitStack() as stack:
        with writing(output), locked(parent):
            _sweep(parent)
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(locked(folder))
        yield folder


def publish(staged: Path, output: Path) -> None:
    """Move a staged model into place. The old model goes first, so that it never meets the new weights."""
    target = _target(output)
    with writing(output), locked(target.parent) as folder:
        keep_mode(target, staged)
        if (data := data_path(staged)).exists():
            keep_mode(data_path(target) if data_path(target).exists() else target, data)
            target.unlink(missing_ok=True)
            sync(folder)
            data.replace(data_path(target))
            sync(folder)
            if not os.path.lexists(beside_link := output.with_name(data.name)):
                beside_link.symlink_to(
                    data_path(target)
                )  # runtimes look for weights beside the path they are given
        staged.replace(target)
        sync(folder)


def _target(output: Path) -> Path:
    """A link stays, and what it leads to is replaced."""
    return Path(os.path.realpath(output)) if output.is_symlink() else output


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), locked(folder, wait=False) as lock:
            if lock is not None:
                shutil.rmtree(folder)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[int | None]:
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


def sync(folder: int | None) -> None:
    if folder is not None:
        os.fsync(folder)
