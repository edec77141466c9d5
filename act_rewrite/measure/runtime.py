"""The one place where onnxruntime is imported, with its telemetry off."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

_MAX_MESSAGE = 400


class CannotMeasure(Exception):
    """There will be no verdict on the numbers. The message names the option that helps."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class RuntimeFailure(Exception):
    """onnxruntime refused to load or to run a model."""


def onnxruntime() -> Any:
    """The module. From 1.29 it reports model file names to Microsoft, unless told not to before import."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        message = f"onnxruntime cannot be imported ({error}). Reinstall it, or pass --no-verify."
        raise CannotMeasure("device", message) from error
    return onnxruntime


def contrib_ops() -> set[str]:
    schemas = onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {f"{each.domain}.{each.name}".removeprefix(".") for each in schemas}


@contextmanager
def contained() -> Iterator[None]:
    """Keep onnxruntime's banners off stdout, and turn its many unrelated exception types into one."""
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        raise RuntimeFailure(_gist(str(error) or type(error).__name__)) from error


def _gist(message: str) -> str:
    """A message without its status prefix and the C++ locations of nested errors."""
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    message = re.sub(
        r"\S+\.(?:cc|cpp|h):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^]]*\])?|\w+) ",
        "",
        message,
    )
    message = " ".join(message.replace("Non-zero status code returned while running", "In").split()).rstrip(
        "."
    )
    return (
        message if len(message) <= _MAX_MESSAGE else f"{message[:150]} ... {message[-_MAX_MESSAGE + 150 :]}"
    )
