"""Read texts from a .txt file, which has one on each line, or from a .jsonl file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from act_rewrite.errors import FileError
from act_rewrite.files import reading
from act_rewrite.measure.inputs.labels import Labeller
from act_rewrite.measure.inputs.record import Origin

SUFFIXES = (".txt", ".jsonl", ".ndjson")
_LONGEST_LINE = 1_000_000


@dataclass(frozen=True)
class Text:
    content: str | tuple[str, str]
    origin: Origin


def read_texts(path: Path, labeller: Labeller) -> Iterator[Text]:
    for number, line in _lines(path):
        place = f"{path}, line {number}"
        fields = {"text": line} if path.suffix.lower() == ".txt" else _fields(line, place)
        text, pair = fields["text"], fields.get("text_pair")
        yield Text((text, pair) if pair else text, labeller.origin(f"line {number}", fields, place))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, each with its number."""
    with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE + 1), ""), start=1):
            if not _is_text(line):
                raise FileError(f"{path}, line {number} is not UTF-8 text, or has a NUL. Save it as UTF-8.")
            if len(line) > _LONGEST_LINE:
                raise FileError(f"{path}, line {number} is past the limit of {_LONGEST_LINE:,} characters.")
            if line := line.strip():
                yield number, line


def _is_text(text: str) -> bool:
    return "\0" not in text and text.encode(errors="replace").decode() == text


def _fields(line: str, place: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise FileError(f"{place} is not JSON: {cause}. Each line must hold one whole object.") from error
    if not isinstance(fields, dict) or "text" not in fields:
        keys = (
            f" It has {', '.join(map(repr, list(fields)[:8]))}."
            if isinstance(fields, dict) and fields
            else ""
        )
        raise FileError(f"{place} must be an object with the key 'text'.{keys}")
    for key, value in (("text", fields["text"]), ("text_pair", fields.get("text_pair") or "")):
        if not (isinstance(value, str) and _is_text(value)):
            raise FileError(f"{place}: '{key}' must be a string with no NUL, not {value!r:.40}.")
    return fields
