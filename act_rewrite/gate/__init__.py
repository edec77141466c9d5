"""From measurements and limits to a verdict. Pure functions, which run nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from act_rewrite.gate.limits import check_limits, limits_for
from act_rewrite.gate.rounding import SelfCheck, check_rounding, explains
from act_rewrite.gate.soundness import check_soundness, doubts
from act_rewrite.gate.tasks import check_tasks, task_limits_for
from act_rewrite.gate.wording import naming
from act_rewrite.options import Limits
from act_rewrite.result import Check, Notice, OutputDrift, Verdict


def verdict(checks: Sequence[Check], *, measured: bool) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "fail" in outcomes:
        return "fail"
    if "inconclusive" in outcomes:
        return "inconclusive"
    return "pass" if measured else "unchecked"


def failures(checks: Sequence[Check]) -> list[Notice]:
    return [Notice(check.code, check.message) for check in checks if check.outcome != "pass"]


def judge(
    outputs: Sequence[OutputDrift], limits: Limits, self_check: SelfCheck | None
) -> Iterator[Check | Notice]:
    """Each output is held to its limits, or else to `self_check`, or else is named in a warning."""
    yield from _judge(outputs, limits, self_check)
    if padded := [each for each in outputs if each.unpadded]:
        unpadded = [
            replace(each.unpadded, task=each.task, same_inputs=each.same_inputs) if each.unpadded else each
            for each in outputs
        ]
        if (would_pass := passes(unpadded, limits, self_check)) != passes(outputs, limits, self_check):
            message = f"The figures of {naming(padded)} include the positions that your mask calls padding."
            yield Notice(
                "padding", f"{message} Without them, the gate would {'pass' if would_pass else 'fail'}."
            )


def _judge(
    outputs: Sequence[OutputDrift], limits: Limits, self_check: SelfCheck | None
) -> Iterator[Check | Notice]:
    unlimited = without_limits(outputs, limits)
    sensitive = {each.name for each in unlimited if self_check and explains(self_check, each)}
    for output in outputs:
        yield from check_soundness(output, limits.max_size_change, is_noise=output.name in sensitive)
    yield from check_limits(outputs, limits)
    yield from check_tasks(outputs, limits)
    yield from doubts(outputs)

    if self_check:
        yield from check_rounding(unlimited, self_check)
    elif unlimited and limits.drift_limits():
        message = f"No limit applies to {naming(unlimited)}, so any finite drift there passes."
        yield Notice("ungated-output", f"{message} Set one with --max-rel-l2.")
    elif unlimited:
        message = f"No drift limit was set, so any finite drift in {naming(unlimited)} passes."
        yield Notice("no-limit", f"{message} Set one with --max-rel-l2.")


def passes(outputs: Sequence[OutputDrift], limits: Limits, self_check: SelfCheck | None) -> bool:
    return all(
        each.outcome == "pass" for each in _judge(outputs, limits, self_check) if isinstance(each, Check)
    )


def without_limits(outputs: Sequence[OutputDrift], limits: Limits) -> list[OutputDrift]:
    """The outputs that have figures, and no limit on any of them. An encoder's drift is not theirs."""
    return [
        each.same_inputs or each
        for each in outputs
        if each.max_abs is not None and not (limits_for(each, limits) or task_limits_for(each, limits))
    ]
