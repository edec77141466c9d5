"""The files that an export keeps beside a model, and the libraries that read them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from act_rewrite.errors import CannotMeasure, FileError
from act_rewrite.files import reading
from act_rewrite.options import AnyPath

CONFIG, TOKENIZER, PREPROCESSOR = "config.json", "tokenizer.json", "preprocessor_config.json"


def beside(model: Path, name: str, given: AnyPath | None = None) -> Path | None:
    """The file that the user named, or whose folder they did. Otherwise by the model, or one folder up."""
    if given is not None:
        return Path(given, name) if Path(given).is_dir() else Path(given)
    folder = model.parent if model.parent.name not in ("", "..") else model.parent.resolve()
    return next((file for each in (folder, folder.parent) if (file := each / name).is_file()), None)


def required(model: Path, name: str, given: AnyPath | None, option: str) -> Path:
    if (file := beside(model, name, given)) is None:
        raise FileError(
            f"These inputs need the model's {name}, and there is none beside {model} or one folder up. "
            f"Pass {option} PATH."
        )
    return file


def read_settings(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    with understanding(path):
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it is not a JSON object")
    return settings


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Report what goes wrong with a file's settings as a fault of that file."""
    try:
        with reading(path):
            yield
    except KeyError as error:
        raise FileError(f"Cannot use {path}: it lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FileError(f"Cannot use {path}: {error}.") from error


def library(name: str, extra: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        message = f'These inputs need {name.partition(".")[0]}. Run: pip install "act-rewrite[{extra}]"'
        raise CannotMeasure("inputs", message) from error
