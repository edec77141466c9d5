"""The self-check: an output with no limit of its own may drift by what rounding causes, and no more."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from act_rewrite.gate.wording import naming, rounded_up
from act_rewrite.result import Check, Notice, OutputDrift, Sensitivity

ROUNDING = 1e-3
ROUNDING_IN_16_BITS = 2e-2
TIES = 0.02  # the share of labels or indices that rounding alone may flip
NEAR_THE_FLOOR = 4  # times the noise floor

# For one site, in relative L2: room for a typed constant such as 0.7979, and none for erf against tanh.
_LOCAL_ROUNDING = 5e-5
_LOCAL_ROUNDING_IN_16_BITS: dict[int, float] = {TensorProto.FLOAT16: 4e-3, TensorProto.BFLOAT16: 3e-2}


@dataclass(frozen=True)
class SelfCheck:
    rounding: float
    """The `departure` that passes with no further questions."""
    keeps_functions: bool = True
    """False if the search chose approximations, which only outputs with a limit may show."""
    sensitivity: Sensitivity | None = None
    target: str | None = None
    """Whose rounding it is, if not that of the model's own types."""

    def allowance(self, output: OutputDrift) -> float:
        return TIES if output.discrete else self.rounding

    def covers(self, output: OutputDrift) -> bool:
        return output.departure <= self.allowance(output)

    def is_rounding(self, output: OutputDrift) -> bool:
        """Whether it is covered, and also has the shape and the NaNs and infinities that it should."""
        return self.covers(output) and not (output.mismatch or output.new_nonfinite or output.lost_nonfinite)


def local_rounding(types: frozenset[int]) -> float:
    return max(
        (_LOCAL_ROUNDING_IN_16_BITS.get(each, _LOCAL_ROUNDING) for each in types), default=_LOCAL_ROUNDING
    )


def explains(check: SelfCheck, output: OutputDrift) -> bool:
    """Whether the original drifts about as far from itself when its sites' results are disturbed."""
    if (floor := _floor_of(check, output)) is None:
        return False
    allowed = check.allowance(output)
    return (
        output.departure <= max(allowed, NEAR_THE_FLOOR * floor.departure)
        and _pooled(output) <= max(allowed, NEAR_THE_FLOOR * _pooled(floor))
        and (output.size_change or 0) <= NEAR_THE_FLOOR * (floor.size_change or 0)
    )


def check_rounding(outputs: Sequence[OutputDrift], check: SelfCheck) -> Iterator[Check | Notice]:
    found = check.sensitivity
    if found and found.local_rel_l2 > found.local_limit:
        message = (
            f"The new nodes at '{found.site}' differ from the old by {found.local_rel_l2:.3g} relative L2 "
            "on the same values, which is more than rounding. Choose another form, or leave it with --skip."
        )
        yield Check("self-check", f"rounding at {found.site}", "fail", message)
    yield from (_check_output(each, check) for each in outputs)

    if sensitive := [each for each in outputs if explains(check, each)]:
        yield _sensitive_model(sensitive, check)
    if flipped := [each for each in outputs if each.discrete and each.departure and check.covers(each)]:
        message = f"A few values of {naming(flipped)} differ, as those at a tie may."
        yield Notice("self-check", f"{message} --min-top1 1 would fail on that.")


def _check_output(output: OutputDrift, check: SelfCheck) -> Check:
    name, stated = f"rounding in {output.name}", f"Output '{output.name}' {_drift(output)}"
    if check.covers(output):
        return Check("self-check", name, "pass", f"{stated}, which is rounding.")
    if explains(check, output):
        return Check("self-check", name, "pass", f"{stated}, which is near the model's noise floor.")

    message = f"{stated}, most on {output.worst['departure'].place}. "
    if check.target:
        message += (
            f"The relative error there reaches {output.departure:.3g}. With no limit, "
            f"that is past rounding for {check.target}, which is {check.allowance(output):g}."
        )
        if not output.discrete and output.rel_l2 is not None and math.isfinite(output.rel_l2):
            message += f" --max-rel-l2 {rounded_up(output.rel_l2)} would pass."
    elif not check.keeps_functions:
        message += "It has no limit, so --auto has to keep it within rounding."
    elif floor := _floor_of(check, output):
        message += f"No site changed its function, and from rounding alone the original {_drift(floor)}."
    else:
        message += "No site changed its function, so that is more than rounding should cause."
    return Check("self-check", name, "fail", message)


def _sensitive_model(outputs: Sequence[OutputDrift], check: SelfCheck) -> Notice:
    assert check.sensitivity
    floor = _floor_of(check, max(outputs, key=_pooled))
    assert floor
    return Notice(
        "noise-floor",
        f"The drift in {naming(outputs)} is the model's own sensitivity. The rewritten sites agree with "
        f"the old to {check.sensitivity.local_rel_l2:.2g}, and with their results disturbed by "
        f"{check.sensitivity.disturbance:.2g} the original itself {_drift(floor)}.",
    )


def _floor_of(check: SelfCheck, output: OutputDrift) -> OutputDrift | None:
    floors = check.sensitivity.noise_floor if check.sensitivity else ()
    return next((each for each in floors if each.name == output.name and each.max_abs is not None), None)


def _pooled(output: OutputDrift) -> float:
    return 1 - (output.top1 or 0) if output.discrete else output.rel_l2 or 0


def _drift(output: OutputDrift) -> str:
    if output.discrete:
        return f"differs in {_pooled(output):.2%} of its values"
    return f"drifts by {output.rel_l2:.3g} relative L2 and {output.max_abs:.3g} max abs"
