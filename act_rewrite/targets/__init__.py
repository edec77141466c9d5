"""The runtimes that `--target` names: those that are run, and those of which only a list is known."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from act_rewrite.names import choose
from act_rewrite.targets.listed import Listed, read_listed

__all__ = ["Installed", "Listed", "Target", "file_of", "find_target", "names"]

_FOLDER = Path(__file__).parent
_RUN_HERE = ("tract", "opencv", "openvino", "qnn")


@dataclass(frozen=True)
class Installed:
    """It is asked what it takes. Its name is also that of its extra, and of its module in `runtimes`."""

    name: str


Target: TypeAlias = Installed | Listed


def names() -> list[str]:
    return [*_RUN_HERE, *sorted(each.stem for each in _FOLDER.glob("*.toml"))]


def file_of(typed: str | os.PathLike[str] | None) -> Path | None:
    """The user's own file, if that is what was given."""
    if typed is None:
        return None
    return Path(typed) if Path(typed).suffix.lower() == ".toml" else None


def find_target(typed: str | os.PathLike[str] | None) -> Target | None:
    if typed is None:
        return None
    if file := file_of(typed):
        return read_listed(file)
    name = choose(os.fspath(typed), [*names(), "FILE.toml"], "target")
    return Installed(name) if name in _RUN_HERE else read_listed(_FOLDER / f"{name}.toml")
