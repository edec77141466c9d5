"""From measurements and limits to a verdict. Pure functions, which run nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Literal

from act_rewrite.options import Limits
from act_rewrite.result import Check, Latency, Notice, OutputDrift, Verdict

# option -> (field of OutputDrift, what a report calls it)
_FIGURES = {
    "max-abs": ("max_abs", "max abs"),
    "max-rel-l2": ("rel_l2", "relative L2"),
    "min-cosine": ("cosine", "cosine"),
    "min-top1": ("top1", "top-1 agreement"),
}
_TIES = 0.02  # the share of labels or indices that rounding alone may flip


@dataclass(frozen=True)
class Rounding:
    """The drift that a respelling may cause. It is exceeded only when both figures are."""

    rel_l2: float
    max_abs: float
    binding: bool = True
    """False for a quantised model, which can amplify rounding without bound."""

    def covers(self, output: OutputDrift) -> bool:
        if output.discrete:
            return output.top1 is None or output.top1 >= 1 - _TIES
        return (output.rel_l2 or 0) <= self.rel_l2 or (output.max_abs or 0) <= self.max_abs


def rounding(*, sixteen_bit: bool, quantised: bool) -> Rounding:
    return Rounding(*((2e-2, 1e-2) if sixteen_bit else (1e-3, 1e-5)), binding=not quantised)


def verdict(checks: Sequence[Check], *, measured: bool) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "fail" in outcomes:
        return "fail"
    if "inconclusive" in outcomes:
        return "inconclusive"
    return "pass" if measured else "unchecked"


def check_drift(
    outputs: Sequence[OutputDrift], limits: Limits, respelling: Rounding | None
) -> Iterator[Check]:
    """`respelling` is given when no rewrite changes its function, and judges outputs that have no limit."""
    for output in outputs:
        yield from _check_soundness(output)
        own = _limits_for(output.name, limits)
        if output.max_abs is None:
            continue
        for option, limit in own.items():
            yield from _check_limit(output, option, limit, limits)
        if respelling and respelling.binding and not own:
            yield _check_rounding(output, respelling)

    if not any(output.elements or output.mismatch for output in outputs):
        message = "Every output is empty, so there is nothing to compare. Pass real samples with --inputs."
        yield Check("useless-reference", "outputs", "inconclusive", message)
    measured = [output for output in outputs if output.max_abs is not None]
    for option, by_output in limits.drift_limits().items():
        field, label = _FIGURES[option]
        for name in by_output if measured else ():
            if all(getattr(output, field) is None for output in outputs if name in (None, output.name)):
                message = (
                    f"--{option} cannot be checked: {f'{name!r} has no' if name else 'no output has a'} "
                    f"{label}."
                )
                yield Check(option, f"{label} of {name or 'any output'}", "inconclusive", message)


def drift_warnings(
    outputs: Sequence[OutputDrift], limits: Limits, respelling: Rounding | None
) -> Iterator[Notice]:
    def naming(wanted: Sequence[OutputDrift]) -> str:
        return ", ".join([*(f"'{each.name}'" for each in wanted[:3]), *["others"] * (len(wanted) > 3)])

    if flat := [each for each in outputs if each.flat or not (each.elements or each.mismatch)]:
        message = f"The reference output {naming(flat)} is nearly constant, zero or empty, and hides drift."
        yield Notice("flat-reference", f"{message} Pass real samples with --inputs.")
    if holed := [each for each in outputs if 0 < each.reference_nonfinite < each.elements]:
        yield Notice(
            "reference-nonfinite",
            f"The reference has NaN or infinity in {naming(holed)}. Drift leaves those out.",
        )
    unlimited = [each for each in outputs if not _limits_for(each.name, limits)]
    if (
        respelling
        and not respelling.binding
        and (over := [each for each in unlimited if not respelling.covers(each)])
    ):
        message = f"{naming(over)} drifts by more than rounding, which quantisation can explain."
        yield Notice("self-check", f"{message} Set --max-rel-l2 to gate on it.")
    if not respelling and not limits.drift_limits():
        yield Notice(
            "no-limit", "No drift limit was set, so any finite drift passes. Set one with --max-rel-l2."
        )


def check_latency(latency: Latency, limit: float) -> Check:
    """Noise must not fail a build, so the whole interval has to be beyond the limit."""
    figures = f"Latency is {latency.ratio:.3f} times the original ({latency.low:.3f} to {latency.high:.3f})"
    if latency.low <= limit:
        return Check("max-slowdown", "latency", "pass", f"{figures}, with a limit of {limit:g}.")
    passing = _rounded(latency.ratio, ROUND_CEILING, digits=3)
    return Check(
        "max-slowdown", "latency", "fail", f"{figures}, over {limit:g}. --max-slowdown {passing} would pass."
    )


def _limits_for(name: str, limits: Limits) -> Mapping[str, float]:
    found = {option: each.get(name, each.get(None)) for option, each in limits.drift_limits().items()}
    return {option: limit for option, limit in found.items() if limit is not None}


def _check_soundness(output: OutputDrift) -> Iterator[Check]:
    name = f"'{output.name}'"
    if output.mismatch:
        yield Check("shape-changed", f"shape of {output.name}", "fail", f"Output {name} {output.mismatch}.")
        return
    yield Check("shape-changed", f"shape of {output.name}", "pass", f"Output {name} keeps its shape.")

    outcome: Literal["pass", "fail", "inconclusive"] = "pass"
    code, message = "new-nonfinite", f"Output {name} has no new NaN or infinity."
    if output.elements and output.reference_nonfinite == output.elements:
        code, outcome = "useless-reference", "inconclusive"
        message = (
            f"The reference output {name} is all NaN or infinite. Pass real samples with --inputs, "
            "or a --range."
        )
    elif output.new_nonfinite:
        outcome, message = "fail", f"Output {name} has {output.new_nonfinite:,} new NaN or infinite values."
    yield Check(code, f"finite values in {output.name}", outcome, message)


def _check_limit(output: OutputDrift, option: str, limit: float, limits: Limits) -> Iterator[Check]:
    field, label = _FIGURES[option]
    if (value := getattr(output, field)) is None:
        return
    is_ceiling = option.startswith("max")
    name, stated = (
        f"{label} of {output.name}",
        f"Output '{output.name}' has a {label} of {value:.{3 if is_ceiling else 7}g}",
    )
    if value <= limit if is_ceiling else value >= limit:
        yield Check(option, name, "pass", f"{stated}, within {limit:g}.")
        return
    message = f"{stated}, {'over' if is_ceiling else 'under'} the limit of {limit:.10g}."
    if math.isfinite(value):
        # A floor near 1 needs a digit for each leading 9.
        digits = 2 if is_ceiling else 2 + int(-math.log10(1 - value))
        passing = _rounded(value, ROUND_CEILING if is_ceiling else ROUND_FLOOR, digits)
        prefix = f"{output.name}=" if output.name in limits.drift_limits()[option] else ""
        message += f" --{option} {prefix}{passing} would pass."
    yield Check(option, name, "fail", message)


def _check_rounding(output: OutputDrift, allowed: Rounding) -> Check:
    name = f"rounding in {output.name}"
    stated = (
        f"Output '{output.name}' drifts by {output.rel_l2:.3g} relative L2 and {output.max_abs:.3g} max abs"
    )
    if allowed.covers(output):
        return Check("self-check", name, "pass", f"{stated}, which is rounding.")
    passing = _rounded(output.max_abs or 0, ROUND_CEILING)
    message = f"{stated}. No site changed its function, so that is more than rounding should cause."
    return Check("self-check", name, "fail", f"{message} --max-abs {passing} would pass.")


def _rounded(value: float, direction: str, digits: int = 2) -> str:
    return f"{float(Context(digits, direction).create_decimal(repr(value))):.15g}"
