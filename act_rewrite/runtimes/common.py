"""What several runtimes need."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, Generic, TypeVar

from act_rewrite.errors import CannotMeasure
from act_rewrite.names import unknown
from act_rewrite.options import RunOptions
from act_rewrite.runtimes.protocol import Values

_Compiled = TypeVar("_Compiled")

_MAX_MESSAGE = 400


def from_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == module
        state = "is not installed" if is_absent else f"cannot be imported ({in_one_line(str(error))})"
        message = f'The target {extra} {state}. Run: pip install "act-rewrite[{extra}]"'
        raise CannotMeasure("device", message) from error


def require_known(options: RunOptions, keys: Collection[str]) -> None:
    for key in options.provider_options.keys() - keys:
        raise unknown(key, sorted(keys), "--provider-option")


def in_one_line(message: str) -> str:
    message = " ".join(message.split()).rstrip(".")
    if len(message) > _MAX_MESSAGE:
        return f"{message[:150]} ... {message[150 - _MAX_MESSAGE :]}"
    return message


class BySize(Generic[_Compiled]):
    """A model that is compiled for the sizes of its inputs, and again whenever those change."""

    def __init__(self, compile_for: Callable[[Values], _Compiled]) -> None:
        self._compile_for = compile_for
        self._latest: dict[object, _Compiled] = {}

    def __call__(self, sample: Values) -> _Compiled:
        sizes = tuple((name, getattr(value, "shape", None)) for name, value in sample.items())
        if sizes not in self._latest:
            self._latest.clear()  # before the next takes its memory
            self._latest[sizes] = self._compile_for(sample)
        return self._latest[sizes]
