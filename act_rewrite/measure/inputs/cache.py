"""Fill a decoder's key-value cache from its own first step. Noise there makes a decoder unstable."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from act_rewrite.measure.inputs.spec import Sample

_SAYS_WHICH_STEP = re.compile(r"key_values|past|present|(?<![a-z])(new|next|updated|(in|out)(put)?)(?![a-z])")


def cache_outputs(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    """The output that feeds each cache input: `present.0.key` for `past_key_values.0.key`."""
    by_stem = {_stem(name): name for name in outputs}
    return {name: by_stem[_stem(name)] for name in inputs if _stem(name) in by_stem}


def with_cache(sample: Sample, before: Sample, after: Sample, sources: Mapping[str, str]) -> Sample:
    """`sample` with the cache that a step on `before` gave."""
    filled = {name: _fitted(after[source], before[name], sample[name]) for name, source in sources.items()}
    return sample | filled


def _stem(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[a-z]+|\d+", _SAYS_WHICH_STEP.sub(".", name.lower())))


def _fitted(present: Any, past: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """What the step added to the cache, repeated or cut to the wanted shape."""
    if np.ndim(present) != wanted.ndim or not np.size(present) or not np.isfinite(present).all():
        return wanted
    for axis, (size, old, new) in enumerate(zip(wanted.shape, past.shape, present.shape, strict=True)):
        start = old if new > old else 0
        present = present.take(start + np.arange(size) % (new - start), axis)
    return np.array(present, wanted.dtype, order="C")
