"""What holds whatever the limits: an output keeps its shape, and its NaNs and infinities."""

import math
from collections.abc import Iterator, Sequence

from act_rewrite.gate.wording import naming, rounded_up
from act_rewrite.result import Check, Notice, OutputDrift, Rows


def check_soundness(output: OutputDrift, max_size_change: float | None, *, is_noise: bool) -> Iterator[Check]:
    """`is_noise` says that rounding alone changes the output as much."""
    yield _check_shape(output, max_size_change, is_noise)
    if not output.mismatch or output.size_change is not None:
        yield _check_finite(output)


def doubts(outputs: Sequence[OutputDrift]) -> Iterator[Check | Notice]:
    """Why the figures may say less than they seem to."""
    empty = [each for each in outputs if not (each.elements or each.mismatch)]
    if len(empty) == len(outputs):
        message = "Every output is empty, so there is nothing to compare. Pass real samples with --inputs."
        yield Check("useless-reference", "outputs", "inconclusive", message)
    if flat := [each for each in outputs if each.flat] + empty:
        message = f"The reference output {naming(flat)} is nearly constant, zero or empty, and hides drift."
        yield Notice("flat-reference", f"{message} Pass real samples with --inputs.")
    if holed := [each for each in outputs if 0 < each.reference_nonfinite < each.elements]:
        message = f"The reference has NaN or infinity in {naming(holed)}. Drift leaves those out."
        yield Notice("reference-nonfinite", message)
    for rows in dict.fromkeys(each.rows for each in outputs if each.rows and each.rows != Rows()):
        message = (
            f"The rows of {naming([each for each in outputs if each.rows == rows])} are ordered by a "
            f"selection, and were matched before they were compared: {rows.moved:,} moved, "
            f"{rows.came:,} came and {rows.went:,} went."
        )
        yield Notice("rows-matched", message)


def _check_shape(output: OutputDrift, limit: float | None, is_noise: bool) -> Check:
    name, stated = f"shape of {output.name}", f"Output '{output.name}' {output.mismatch or 'keeps its shape'}"
    if (share := output.size_change) is None:
        return Check("shape-changed", name, "fail" if output.mismatch else "pass", f"{stated}.")

    stated += f", a size that depends on the data, by a share of {share:.3g}"
    if limit is not None and share <= limit:
        return Check("shape-changed", name, "pass", f"{stated}, within {limit:g}.")
    if limit is None and is_noise:
        return Check("shape-changed", name, "pass", f"{stated}, as it does from rounding alone.")
    advice = f" --max-size-change {rounded_up(share)} would pass." if math.isfinite(share) else ""
    return Check("shape-changed", name, "fail", f"{stated}.{advice}")


def _check_finite(output: OutputDrift) -> Check:
    name, subject = f"finite values in {output.name}", f"Output '{output.name}'"
    if output.new_nonfinite:
        message = f"{subject} has {output.new_nonfinite:,} new NaN or infinite values."
        return Check("new-nonfinite", name, "fail", message)
    if output.lost_nonfinite:
        message = f"{subject} differs at {output.lost_nonfinite:,} values that were NaN or infinite."
        return Check("lost-nonfinite", name, "fail", message)
    if output.elements and output.reference_nonfinite == output.elements:
        message = f"The reference output '{output.name}' is all NaN or infinite."
        return Check(
            "useless-reference",
            name,
            "inconclusive",
            f"{message} Pass real samples with --inputs, or a --range.",
        )
    return Check("new-nonfinite", name, "pass", f"{subject} has no new NaN or infinity.")
