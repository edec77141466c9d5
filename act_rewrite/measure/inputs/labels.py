"""Turn the labels that people write into the numbers of a model's classes."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from act_rewrite.errors import FileError
from act_rewrite.measure.inputs.companions import CONFIG, read_settings, understanding
from act_rewrite.measure.inputs.record import Origin
from act_rewrite.names import fold

KEYS = ("label", "labels")


class Labeller:
    """A label that names no class is an error only if a limit depends on it."""

    def __init__(self, config: Path | None, *, is_needed: bool, keeps_extras: bool) -> None:
        self._config, self._is_needed, self.keeps_extras = config, is_needed, keeps_extras

    def origin(self, name: str | None, extras: Mapping[str, Any], place: str) -> Origin:
        """`extras` is what a sample has beside its inputs, and `place` is for messages."""
        written = next((extras[key] for key in KEYS if extras.get(key) is not None), None)
        label = None if written is None else self._numbers(written, place)
        return Origin(name, label, dict(extras) if self.keeps_extras else {})

    def class_named(self, name: str) -> int | None:
        if len(numbers := self._classes.get(_folded(name), set())) == 1:
            return min(numbers)
        return int(name) if name.strip().removeprefix("-").isdecimal() and len(name) < 10 else None

    def _numbers(self, written: Any, place: str) -> NDArray[np.int64] | None:
        try:
            labels = np.asarray(written)
            if labels.dtype.kind in "US":
                labels = np.reshape(
                    [self.class_named(each) for each in labels.astype(str).flat], labels.shape
                )
            with np.errstate(invalid="ignore"):
                if ((numbers := labels.astype(np.int64)) == labels).all():
                    return numbers
        except (ValueError, TypeError, OverflowError):
            pass
        if not self._is_needed:
            return None
        where = f"one class in {self._config}" if self._config else f"named in a {CONFIG} beside the model"
        raise FileError(f"{place}: the label {written!r:.60} is neither a whole number nor {where}.")

    @cached_property
    def _classes(self) -> Mapping[str, set[int]]:
        """ImageNet's have several names each, as in `tabby, tabby cat`."""
        whole, parts = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
        if self._config:
            settings = read_settings(self._config)
            with understanding(self._config):
                names = [(name, number) for number, name in (settings.get("id2label") or {}).items()]
                for name, number in names or (settings.get("label2id") or {}).items():
                    whole[_folded(str(name))].add(int(number))
                    for part in str(name).split(","):
                        parts[_folded(part)].add(int(number))
        return parts | whole


def _folded(name: str) -> str:
    return fold(name).replace(" ", "-")
