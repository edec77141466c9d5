"""Look up names that people type, and read the hints in those of a model."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TypeVar

from act_rewrite.errors import UsageError

_MOST_LISTED = 16
_CACHE = re.compile(r"(?<![a-z])(presents?|past|cache)(?![a-z])", re.IGNORECASE)
_CLASSES = re.compile("logit|prob|score|class|label|pred", re.IGNORECASE)

_Value = TypeVar("_Value")


def fold(name: str) -> str:
    """The spelling under which names are compared: case is ignored, and `_` equals `-`."""
    return name.strip().lower().replace("_", "-")


def choose(typed: str, choices: Iterable[str], what: str) -> str:
    """The choice that `typed` names."""
    by_folded = {fold(choice): choice for choice in choices}
    if fold(typed) not in by_folded:
        raise unknown(typed, by_folded.values(), what)
    return by_folded[fold(typed)]


def unknown(typed: str, choices: Iterable[str], what: str) -> UsageError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    by_folded = {fold(choice): choice for choice in choices}
    message = f"Unknown {what} '{typed}'."
    if nearest := get_close_matches(fold(typed), by_folded, n=1):
        message += f" Did you mean '{by_folded[nearest[0]]}'?"
    if 0 < len(by_folded) <= _MOST_LISTED:
        message += f" Choose from: {', '.join(by_folded.values())}."
    return UsageError(message)


def matches(name: str, pattern: str) -> bool:
    """A name always matches itself, even when it has brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def key_for(name: str, settings: Mapping[str | None, object]) -> str | None:
    """Of the keys that cover a name: itself, or else the longest glob. None stands for all other names."""
    globs = (key for key in settings if key is not None and matches(name, key))
    return max(globs, key=lambda key: (key == name, len(key)), default=None)


def setting_for(name: str, settings: Mapping[str | None, _Value]) -> _Value | None:
    return settings.get(key_for(name, settings))


def require_matches(keys: Iterable[str | None], names: Collection[str], what: str) -> None:
    for key in keys:
        if key is not None and not any(matches(name, key) for name in names):
            raise unknown(key, names, what)


def some_of(items: Sequence[str], most: int) -> str:
    """As in `a, b and 3 more`."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def is_cache(name: str) -> bool:
    return bool(_CACHE.search(name))


def names_classes(name: str) -> bool:
    return bool(_CLASSES.search(name))


class Distinct:
    """Branches and functions may repeat a name, and options must be able to tell their nodes apart."""

    def __init__(self) -> None:
        self._count = Counter[str]()

    def of(self, name: str) -> str:
        self._count[name] += 1
        return name if self._count[name] == 1 else f"{name}#{self._count[name]}"
