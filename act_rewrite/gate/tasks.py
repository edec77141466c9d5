"""The limits in the terms of a task: KL divergence, recall of neighbours and the fall of a score."""

import math
from collections.abc import Iterator, Sequence

from act_rewrite.gate.limits import binding_none_of
from act_rewrite.gate.wording import Figure, naming
from act_rewrite.names import key_for, setting_for
from act_rewrite.options import Limits
from act_rewrite.result import Check, Notice, OutputDrift, TaskFigure

FEWEST_FOR_RECALL = 20  # with fewer, ten neighbours drawn at random would be right more often than not
_MOST_NAMED = 3

FIGURES = {
    "max-kl": Figure("kl", "KL divergence", is_ceiling=True),
    "min-recall": Figure("recall", "neighbour recall", is_ceiling=False),
    "max-score-drop": Figure("score_drop", "score drop", is_ceiling=True),
}
_NEEDS = {
    "max-kl": "It needs floats with an axis of classes.",
    "min-recall": "It needs floats with the same number of features for each sample.",
    "max-score-drop": "It needs labels in --inputs that fit the classes, or a --score that reads it.",
}


def task_limits_for(output: OutputDrift, limits: Limits) -> dict[str, float]:
    return {
        option: limit
        for option, by_output in limits.drift_limits().items()
        if option in FIGURES
        and FIGURES[option].field in output.task
        and (limit := setting_for(output.name, by_output)) is not None
    }


def check_tasks(outputs: Sequence[OutputDrift], limits: Limits) -> Iterator[Check | Notice]:
    """A score that reads several outputs is one figure, and one check."""
    sharing: dict[tuple[str, float, int], list[OutputDrift]] = {}
    for output in outputs:
        for option, limit in task_limits_for(output, limits).items():
            sharing.setdefault((option, limit, id(output.task[FIGURES[option].field])), []).append(output)
    for (option, limit, _), group in sharing.items():
        yield from _check(group, option, limit, limits)
    if any(each.max_abs is not None for each in outputs):
        for option, figure in FIGURES.items():
            measured = [each for each in outputs if figure.field in each.task]
            for key in binding_none_of(measured, option, limits):
                yield figure.unmeasured(option, key, _NEEDS[option])


def _check(
    outputs: Sequence[OutputDrift], option: str, limit: float, limits: Limits
) -> Iterator[Check | Notice]:
    figure, output = FIGURES[option], outputs[0]
    found, name = output.task[figure.field], f"{figure.label} of {output.name}"
    if why := _why_it_cannot_fail(option, found, limit):
        yield Check(option, name, "inconclusive", f"--{option} cannot be checked on '{output.name}': {why}")
        return
    value, where = found.value, f"over {found.samples:,} samples"
    if limits.per_sample and found.worst:
        value, where = found.worst[0].value, f"on {found.worst[0].place}"
    stated = f"Output {naming(outputs)} has a {figure.spell(value)} {where}{_both_scores(found)}"
    if figure.allows(value, limit) or math.isclose(value, limit):  # 3 of 300 is within 0.01
        yield Check(option, name, "pass", f"{stated}, within {limit:g}.")
        if _is_guessing(found):
            message = f"The original's accuracy, {found.original:.3g}, is no better than a guess."
            yield Notice("labels", f"{message} Check that the labels are the model's classes.")
        return
    message = f"{stated}, {figure.against(limit)}."
    if found.worst and not limits.per_sample:
        message += f" The worst: {'; '.join(each.place for each in found.worst[:_MOST_NAMED])}."
    key = key_for(output.name, limits.drift_limits()[option])
    yield Check(option, name, "fail", message + figure.advice(option, key, value))


def _both_scores(found: TaskFigure) -> str:
    if found.original is None:
        return ""
    return f" ({found.original:.4g} to {found.rewritten:.4g}: {found.worse:,} worse, {found.better:,} better)"


def _why_it_cannot_fail(option: str, found: TaskFigure, limit: float) -> str | None:
    if option == "min-recall" and found.samples < FEWEST_FOR_RECALL:
        return (
            f"ten nearest neighbours need {FEWEST_FOR_RECALL} distinct samples, and there are "
            f"{found.samples}. Pass more with --inputs."
        )
    if found.chance is not None and (found.original or 0) <= min(limit, found.chance):
        return (
            f"the original's accuracy is {found.original:.3g}, which cannot fall by more than the limit. "
            "Check that the labels are the model's classes."
        )
    return None


def _is_guessing(found: TaskFigure) -> bool:
    if found.chance is None or found.original is None or found.original == 1:
        return False
    return found.original <= found.chance + math.sqrt(found.chance * (1 - found.chance) / found.samples)
