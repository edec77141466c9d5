"""Measure a rewritten model, with what is known of the rewrite taken into account."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from act_rewrite import gate
from act_rewrite.errors import CannotMeasure
from act_rewrite.measure.change import Change
from act_rewrite.measure.coverage import Coverage, coverage
from act_rewrite.measure.reference import Reference, Trial, try_model
from act_rewrite.model.model import Model
from act_rewrite.model.scope import index_scopes
from act_rewrite.options import Options
from act_rewrite.pipeline import steps
from act_rewrite.pipeline.basis import Basis
from act_rewrite.pipeline.changes import changes_of
from act_rewrite.pipeline.evidence import Finding
from act_rewrite.pipeline.fused_back import look_behind_fusion
from act_rewrite.pipeline.self_check import self_check
from act_rewrite.result import Check, Drift, Notice
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.plan import Plan

_INVISIBLE = 1e-6  # a departure that float32 rounding alone gives


def verify(
    survey: Survey, plan: Plan, saved: Model, basis: Basis, options: Options, *, asked_to_approximate: bool
) -> Iterator[Finding]:
    reference = basis.reference
    if basis.lowering:
        message = "onnxruntime cannot run the original model, so its exact lowering is the reference."
        yield Notice("lowered-reference", message)
    yield from steps.describe_inputs(reference.samples, options)
    trial = try_model(reference, reference.runner, saved, "rewritten", options.class_axes())
    yield from steps.describe_device(reference, trial)
    if basis.is_the_result_of(plan):
        message = (
            "The output is that same lowering. It loads and runs, and there is nothing to compare it with."
        )
        yield Notice("unchecked", message)
        return

    yield (
        drift := Drift(outputs=trial.outputs, reference="exact lowering" if basis.lowering else "original")
    )
    check = None if asked_to_approximate else self_check(survey, plan, reference, trial, options)
    yield (drift := replace(drift, sensitivity=check.sensitivity if check else None))
    yield from gate.judge(trial.outputs, options, check)
    yield from steps.note_quantisation(reference, trial)
    changes = changes_of(survey, plan)
    yield from _note_fallback(changes, trial)
    yield from steps.time_both(reference, trial, options)

    if changes:
        try:
            covered = coverage(reference, reference, changes)
        except CannotMeasure as obstacle:
            yield _unexercised(
                f"It is not known which sites ran. {obstacle}", not plan.keeps_functions, options
            )
        else:
            yield covered
            yield (drift := replace(drift, branches_not_run=covered.branches_not_run))
            yield from _check_exercised(plan, covered, trial, options)
            yield from _note_idle_lowerings(survey, covered)
        yield from look_behind_fusion(survey, plan, reference, trial, drift, options)


def idle_approximations(survey: Survey, plan: Plan, reference: Reference) -> list[str]:
    """The sites whose function changes, and that no sample reaches."""
    if plan.keeps_functions:
        return []
    ran = coverage(reference, reference, changes_of(survey, plan)).ran
    return [each.site.name for each in plan.rewritten if each.error and ran.get(each.site.name) is False]


def _check_exercised(plan: Plan, covered: Coverage, trial: Trial, options: Options) -> Iterator[Finding]:
    idle = [each for each in plan.rewritten if covered.ran.get(each.site.name) is False]
    if idle:
        first = max(idle, key=lambda each: each.error)
        others = f", nor {len(idle) - 1} more" if len(idle) > 1 else ""
        changed = ", whose function changed" if first.error else ""
        message = f"No sample reached the rewritten site '{first.site.name}'{changed}{others}."
        advice = "Add samples that do with --inputs, or leave it with --skip."
        yield _unexercised(f"{message} {advice}", bool(first.error), options)
    elif not plan.keeps_functions:
        yield from steps.note_branches(covered.branches_not_run)

    ran_changed = any(each.error and each not in idle for each in plan.rewritten)
    if ran_changed and all(each.departure < _INVISIBLE and not each.mismatch for each in trial.outputs):
        message = "The function changed, and no output showed it on these samples. Others may drift."
        yield Notice("unseen-change", message)


def _note_idle_lowerings(survey: Survey, covered: Coverage) -> Iterator[Notice]:
    if idle := [each.name for each in survey.first_pass.lowered if covered.ran.get(each.name) is False]:
        others = f", nor {len(idle) - 1} more" if len(idle) > 1 else ""
        message = f"No sample reached the lowered node '{idle[0]}'{others}."
        yield Notice("unexercised", f"{message} Add samples that do with --inputs.")


def _unexercised(message: str, function_changed: bool, options: Options) -> Finding:
    """A limit cannot be said to hold for a change that was never measured."""
    if function_changed and options.drift_limits():
        return Check("unexercised", "rewritten sites ran", "inconclusive", message)
    return Notice("unexercised", message)


def _note_fallback(changes: Sequence[Change], trial: Trial) -> Iterator[Notice]:
    if not (on_cpu := trial.placement.on_cpu):
        return
    scopes = index_scopes(trial.model)
    moved = (
        each
        for each in changes
        if any(node.name in on_cpu for node in each.nodes_in(scopes[each.scope.number]))
    )
    fallen = list(dict.fromkeys(each.name for each in moved))
    if fallen:
        message = (
            f"{len(fallen)} of the rewritten sites ran on the CPU, not on {trial.runner.device.provider}"
        )
        yield Notice("cpu-fallback", f"{message}, first '{fallen[0]}'. Try another form.")
