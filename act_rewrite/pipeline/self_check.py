"""Gather what the gate needs to judge outputs that have no limit."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from act_rewrite import gate
from act_rewrite.gate.rounding import ROUNDING, ROUNDING_IN_16_BITS, SelfCheck, explains, local_rounding
from act_rewrite.measure.change import Change
from act_rewrite.measure.reference import Reference, Trial, try_model
from act_rewrite.measure.sensitivity import disturbed, local_errors
from act_rewrite.model.walk import tensors
from act_rewrite.options import Limits
from act_rewrite.result import Sensitivity
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.plan import Plan
from act_rewrite.rewriter.scalars import epsilon_of

_SIXTEEN_BIT = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
# Rounding may tip one value over a step, such as a quantiser's, that a single draw of noise misses.
_LOUDER = (1, 4, 16)


def changes_of(plan: Plan) -> list[Change]:
    named = [(each.site.name, each.patch) for each in plan.decisions if each.patch]
    named += [(f"{each.root.name} (scale {number})", each) for number, each in enumerate(plan.folds)]
    return [
        Change(name, patch.scope.number, frozenset(patch.reads), patch.root.outputs[0], patch.types)
        for name, patch in named
    ]


def self_check(survey: Survey, plan: Plan, reference: Reference, trial: Trial, limits: Limits) -> SelfCheck:
    """Drift past rounding earns a closer look, which costs runs: at each site, then at the noise floor."""
    check = SelfCheck(rounding_in(survey), plan.keeps_functions)
    suspects = [
        each
        for each in gate.without_limits(trial.outputs, limits)
        if not check.covers(each) or (each.size_change and limits.max_size_change is None)
    ]
    changes = changes_of(plan)
    if not (suspects and changes and plan.keeps_functions):
        return check

    errors = local_errors(reference, trial.model, changes)
    worst = max(changes, key=lambda each: errors.get(each.name, 0) / local_rounding(each.types))
    found = Sensitivity(
        site=worst.name, local_rel_l2=errors.get(worst.name, 0), local_limit=local_rounding(worst.types)
    )
    if found.local_rel_l2 > found.local_limit:
        return replace(check, sensitivity=found)

    for factor in _LOUDER:
        shares = _disturbances(changes, errors, factor)
        model = disturbed(reference.model, changes, shares)
        floor = try_model(reference, reference.runner, model, "disturbed", limits.class_axes()).outputs
        check = replace(
            check, sensitivity=replace(found, disturbance=max(shares.values()), noise_floor=floor)
        )
        if all(explains(check, each) for each in suspects):
            break
    return check


def rounding_in(survey: Survey) -> float:
    proto = survey.model.proto
    types = {
        *(each for site in survey.sites for each in site.types),
        *(each.data_type for each in tensors(proto)),
        *(each.type.tensor_type.elem_type for each in (*proto.graph.input, *proto.graph.output)),
        *(node.attributes.get("to") for scope in survey.scopes for node in scope.nodes if node.op == "Cast"),
    }
    return ROUNDING_IN_16_BITS if types & _SIXTEEN_BIT else ROUNDING


def _disturbances(changes: Sequence[Change], errors: dict[str, float], factor: int) -> dict[str, float]:
    """Within rounding, and at least one step of it: a rewrite also changes what is fused around it."""
    shares = {}
    for each in changes:
        step = max(epsilon_of(each.types), epsilon_of({TensorProto.FLOAT}))  # the noise is drawn in float32
        shares[each.name] = min(max(errors.get(each.name, 0), step) * factor, local_rounding(each.types))
    return shares
