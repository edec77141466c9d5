"""A target that is not run, as its TOML file describes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from act_rewrite.errors import UsageError
from act_rewrite.files import reading_toml
from act_rewrite.names import choose
from act_rewrite.options import LOWEST_OPSET

_KINDS: dict[type, str] = {
    str: "text in quotes",
    int: "a whole number",
    bool: "true or false",
    list: "a list of ops",
}
_KEYS: dict[str, type] = {
    "name": str,
    "version": str,
    "source": str,
    "missing": list,
    "present": list,
    "never-write": list,
    "opset": int,
    "float16": bool,
    "fallback": str,
}


@dataclass(frozen=True, kw_only=True)
class Listed:
    name: str
    version: str | None = None
    source: str | None = None
    missing: Sequence[str] = ()
    """As `--avoid` takes them."""
    present: Sequence[str] = ()
    """Non-standard ops that it has, although `missing` says `contrib`."""
    never_write: Sequence[str] = ()
    """Ops that may stay, and that no rewrite is to bring in."""
    opset: int | None = None
    """The highest that it takes."""
    float16: bool = False
    fallback: str | None = None
    """Where a node runs that it lacks, if anywhere."""


def read_listed(path: Path) -> Listed:
    with reading_toml(path) as document:
        values = dict(_checked(key, value) for key, value in document.items())
        if not (values.get("missing") or values.get("opset")):
            raise UsageError(
                "a target needs 'missing', a list of ops, or 'opset', the highest that it takes."
            )
        if values.get("opset", LOWEST_OPSET) < LOWEST_OPSET:
            raise UsageError(f"'opset' must be at least {LOWEST_OPSET}, the lowest that can be written.")
    return Listed(**{"name": path.stem, **values})


def _checked(typed: str, value: Any) -> tuple[str, Any]:
    key = choose(typed, _KEYS, "key")
    if _KEYS[key] is list and isinstance(value, str):
        value = [value]
    if type(value) is not _KEYS[key] or (
        isinstance(value, list) and not all(type(op) is str for op in value)
    ):
        raise UsageError(f"'{key}' must be {_KINDS[_KEYS[key]]}.")
    return key.replace("-", "_"), value
