"""Whether a model that agrees on a 16-bit target does so only by luck."""

import math
from collections.abc import Iterator

from act_rewrite import gate
from act_rewrite.errors import CannotMeasure
from act_rewrite.gate.rounding import SelfCheck
from act_rewrite.measure.ranges import FLOAT16_MAX, Place, drift_of, narrowed, peaks_of
from act_rewrite.measure.reference import Reference
from act_rewrite.model.model import Model
from act_rewrite.model.scope import index_scopes
from act_rewrite.options import Limits
from act_rewrite.result import Check, Notice

# A float16 with no infinity, as Qualcomm's is, ends at twice the standard's largest number. A target that is
# right about a value past that has not held it in 16 bits. One that is right short of it has shown nothing.
_WITHOUT_INFINITY = 2 * FLOAT16_MAX
_MOVED = 0.1
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")


def check_overflow(
    reference: Reference, model: Model, rounding: SelfCheck, limits: Limits, *, was_run: bool
) -> Iterator[Check | Notice]:
    scopes = index_scopes(model)

    def matters(places: list[Place]) -> bool:
        """A mask is absorbed by its softmax. But a softmax that is sure of itself hides real harm too."""
        if not places:
            return False
        after = peaks_of(reference, clipped := narrowed(model, places, rounded=False))
        moved = (
            place
            for place, peak in peaks.items()
            if not math.isclose(peak, after.get(place, peak), rel_tol=_MOVED)
        )
        readers = (node for number, name in moved for node in scopes[number].consumers.get(name, ()))
        return any(node.op in _LAYERS for node in readers) or not gate.passes(
            drift_of(reference, clipped), limits, rounding
        )

    try:
        peaks = peaks_of(reference, model)
        over = [place for place, peak in peaks.items() if peak > FLOAT16_MAX]
        if not matters(over):
            return
        near = [place for place in over if peaks[place] <= _WITHOUT_INFINITY]
        is_luck = was_run and matters(near)
    except CannotMeasure as obstacle:
        yield Notice("float16-overflow", f"It is not known whether any value overflows float16. {obstacle}")
        return

    number, value = min(near if is_luck else over, key=peaks.__getitem__)
    node = scopes[number].producers.get(value)
    subject = f"The {node.op} at '{node.name}'" if node else f"'{value}'"
    stated = (
        f"{subject} reaches {peaks[number, value]:.3g}, and later layers need more than float16's 65,504."
    )
    if is_luck:
        message = f"{stated} {rounding.target} got by on these samples, and may not on the next."
        yield Check(
            "float16-overflow", "range of float16", "fail", f"{message} --fit-float16 rescales such values."
        )
    else:
        yield Notice("float16-overflow", f"{stated} --fit-float16 rescales such values.")
