"""Look up names that people type."""

from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches

from act_rewrite.errors import UsageError

_MOST_LISTED = 16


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


class Distinct:
    """Branches and functions may repeat a name, and options must be able to tell their nodes apart."""

    def __init__(self) -> None:
        self._count = Counter[str]()

    def of(self, name: str) -> str:
        self._count[name] += 1
        return name if self._count[name] == 1 else f"{name}#{self._count[name]}"
