"""A tokenizer.json, without the padding and the cut that it was saved with."""

import json
from pathlib import Path
from typing import Any

from act_rewrite.errors import FileError
from act_rewrite.measure.inputs.companions import library, read_settings, understanding


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self.path, self._settings = path, read_settings(path)
        self._by_length: dict[int | None, Any] = {}
        padding = self._settings.get("padding") or {}
        known = (self._cutting_at(None).token_to_id(each) for each in ("[PAD]", "<pad>"))
        with understanding(path):
            self.pad_id: int = padding.get("pad_id", next((each for each in known if each is not None), 0))
            self.pads_left = str(padding.get("direction")).lower() == "left"

    def encode(self, text: str | tuple[str, str], most: int | None = None) -> tuple[list[int], list[int]]:
        """Ids and type ids. A cut keeps the special tokens."""
        tokenizer = self._cutting_at(most)
        try:
            (encoding,) = tokenizer.encode_batch([text])
        except Exception as error:  # the library raises no narrower type
            raise FileError(f"{self.path} cannot encode {text!r:.60}: {error}.") from error
        return encoding.ids[:most], encoding.type_ids[:most]

    def _cutting_at(self, most: int | None) -> Any:
        """Versions 0 and 1 of the library differ in their setters, and read the same JSON."""
        if most not in self._by_length:
            tokenizers = library("tokenizers", "text")
            cut = most and {"max_length": most, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
            try:
                text = json.dumps(self._settings | {"padding": None, "truncation": cut})
                tokenizer = tokenizers.Tokenizer.from_str(text)
                self._by_length[most] = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            except Exception as error:
                raise FileError(f"{self.path} is not a tokenizer.json: {error}.") from error
        return self._by_length[most]
