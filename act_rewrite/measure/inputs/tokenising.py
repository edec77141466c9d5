"""Make a model's samples from texts. They are cut or padded only where the model needs it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from act_rewrite.errors import FileError
from act_rewrite.measure.inputs.arrays import filled, groups_of
from act_rewrite.measure.inputs.record import Record
from act_rewrite.measure.inputs.spec import Sample
from act_rewrite.measure.inputs.texts import Text
from act_rewrite.measure.inputs.token_inputs import TokenInputs, Tokens
from act_rewrite.measure.inputs.tokenizer import Tokenizer
from act_rewrite.result import Notice
from act_rewrite.runtimes.protocol import Refused, Values

MOST_TOKENS = 8192
_FIRST_TRY = 64


class Tokeniser:
    """`run` raises Refused. It is how the longest text that the model takes is found."""

    def __init__(self, inputs: TokenInputs, tokenizer: Tokenizer, run: Callable[[Sample], Values]) -> None:
        self._inputs, self._tokenizer, self._run = inputs, tokenizer, run
        self._most, self._known_to_run = inputs.length, 0
        self._cut, self._first_cut = 0, ""

    def records(self, texts: Iterable[Text]) -> Iterator[Record]:
        batch = self._inputs.batch or 1
        for group in groups_of(texts, batch):
            rows = [*map(self._encoded, group)]
            length = self._inputs.length or max(map(len, rows))
            rows = [
                each.padded(length, self._tokenizer.pad_id, left=self._tokenizer.pads_left) for each in rows
            ]
            tokens = Tokens(
                filled(np.vstack([each.ids for each in rows]), batch),
                filled(np.vstack([each.types for each in rows]), batch),
                filled(np.vstack([each.real for each in rows]), batch),
            )
            record = Record(
                self._inputs.feed(tokens),
                [each.origin for each in group],
                by_row=True,
                filler=batch - len(group),
                masks={} if tokens.real.all() else {"own": tokens.real},
                is_our_padding=True,
            )
            yield record
            if self._inputs.has_two_branches and length > 1 and not record.masks and not self._inputs.length:
                yield replace(record.a_step_later(), feed=self._last_step(tokens))

    def notices(self) -> Iterator[Notice]:
        if self._cut:
            others = f" and {self._cut - 1:,} more were" if self._cut > 1 else " was"
            yield Notice(
                "texts-cut", f"The model takes {self._most} tokens, so {self._first_cut}{others} cut."
            )

    def _last_step(self, tokens: Tokens) -> Sample:
        outputs = self._run(self._inputs.feed(tokens[:-1]))
        cache = {name: outputs[source] for name, source in self._inputs.caches.items()}
        return self._inputs.feed(tokens[-1:], cache, past=len(tokens) - 1)

    def _encoded(self, text: Text) -> Tokens:
        ids, types = self._tokenizer.encode(text.content)
        if not ids:
            raise FileError(f"{self._tokenizer.path} makes no token of {text.origin.name}.")
        if self._inputs.vocabulary and max(ids) >= self._inputs.vocabulary:
            raise FileError(
                f"{self._tokenizer.path} gives {text.origin.name} the token {max(ids)}, and the model has "
                f"{self._inputs.vocabulary:,}. Pass the model's own with --tokenizer."
            )
        if self._most is None:
            self._try_up_to(min(len(ids), MOST_TOKENS), ids[0])
        if self._most and len(ids) > self._most:
            self._cut, self._first_cut = self._cut + 1, self._first_cut or str(text.origin.name)
            ids, types = self._tokenizer.encode(text.content, self._most)
        if len(ids) > max(MOST_TOKENS, self._most or 0):
            raise FileError(f"The text on {text.origin.name} is past the limit of {MOST_TOKENS:,} tokens.")
        return Tokens(np.array([ids]), np.array([types]), np.ones((1, len(ids)), bool))

    def _try_up_to(self, length: int, token: int) -> None:
        """Double the length while the model runs, and then halve the gap to where it does not."""
        too_long = None
        while self._known_to_run < length and (too_long is None or too_long - self._known_to_run > 1):
            doubled = min(max(2 * self._known_to_run, _FIRST_TRY), length)
            attempt = doubled if too_long is None else (self._known_to_run + too_long) // 2
            try:
                self._run(self._inputs.feed(Tokens.plain(np.full((self._inputs.batch or 1, attempt), token))))
                self._known_to_run = attempt
            except Refused:
                too_long = attempt
        if too_long is not None:
            self._most = self._known_to_run  # at 0 the length is not the cause, and the run will say what is
