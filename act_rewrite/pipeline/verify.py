"""Measure a rewritten model, with what is known of the rewrite taken into account."""

from collections import Counter
from dataclasses import replace

from onnx import TensorProto

from act_rewrite import gate
from act_rewrite.catalog.recognise import recognise
from act_rewrite.expr.tree import bare
from act_rewrite.measure.baseline import Baseline
from act_rewrite.measure.runtime import CannotMeasure
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import count_ops
from act_rewrite.model.walk import tensors
from act_rewrite.options import Options
from act_rewrite.pipeline.evidence import Evidence, describe_inputs, measure, setup_for
from act_rewrite.progress import Progress
from act_rewrite.result import DeviceReport, Notice
from act_rewrite.rewriter.apply import apply
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.forms import contrib_op
from act_rewrite.rewriter.plan import Plan, lowering_of

_SIXTEEN_BIT = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
_QUANTISED = ("Quantize", "QLinear", "Integer", "NBits", "QAttention", "QGemm")


def open_baseline(
    evidence: Evidence, survey: Survey, plan: Plan, options: Options, progress: Progress
) -> Baseline:
    """The original or, where onnxruntime cannot run that, its exact lowering at the plan's sites."""
    setup = setup_for(options)
    try:
        return Baseline(survey.model, setup, options, progress)
    except CannotMeasure as obstacle:
        if obstacle.code not in ("load", "run") or not (lowering := lowering_of(survey, plan)):
            raise
        # A copy, because the traceback would keep the original's session in memory.
        refusal = CannotMeasure(obstacle.code, str(obstacle))
    try:
        baseline = Baseline(apply(survey, lowering), setup, options, progress, "exactly lowered")
    except CannotMeasure as obstacle:
        raise (obstacle if (refusal.code, obstacle.code) == ("load", "run") else refusal) from None
    message = "onnxruntime cannot run the original model, so its exact lowering is the reference."
    evidence.warnings.append(Notice("lowered-reference", message))
    return baseline


def verify(
    evidence: Evidence,
    baseline: Baseline,
    survey: Survey,
    plan: Plan,
    saved: Model,
    options: Options,
    progress: Progress,
) -> None:
    is_lowered = baseline.model is not survey.model
    if is_lowered and _is_the_lowering(survey, plan):
        describe_inputs(evidence, baseline, options)
        baseline.release()
        evidence.device = baseline.device_report(baseline.trial(saved))
        message = (
            "The output is that same lowering. It loads and runs, and there is nothing to compare it with."
        )
        evidence.warnings.append(Notice("unchecked", message))
        return

    measure(evidence, baseline, saved, options, rounding_for(survey, plan), progress)
    assert evidence.drift and evidence.device
    evidence.drift = replace(evidence.drift, reference="exact lowering" if is_lowered else "original")
    _note_fallback(evidence, plan)
    if options.opt_level != "off" and (rebuilt := _fused_back(plan, saved, evidence.device)):
        evidence.drift = replace(evidence.drift, fused_back=rebuilt)
        kernels = " and ".join(rebuilt)
        message = (
            f"onnxruntime fused the rewritten nodes into {kernels}, so drift and latency are that kernel's."
        )
        try:
            plain = Baseline(
                baseline.model, replace(baseline.setup, opt_level="off"), baseline.samples, progress
            )
            plain.release()
            evidence.drift = replace(evidence.drift, unoptimised=plain.trial(saved).outputs)
            message += " Drift with optimisation off is given as well."
        except CannotMeasure:
            message += " With optimisation off, the models do not run."
        evidence.warnings.append(Notice("fused-back", message))


def rounding_for(survey: Survey, plan: Plan) -> gate.Rounding | None:
    """The drift that is allowed without a limit, if every rewrite keeps its function."""
    if any(each.error for each in plan.decisions):
        return None
    proto = survey.model.proto
    types = {
        *(each for site in survey.sites for each in site.types),
        *(each.data_type for each in tensors(proto)),
        *(each.type.tensor_type.elem_type for each in (*proto.graph.input, *proto.graph.output)),
        *(node.attributes.get("to") for scope in survey.scopes for node in scope.nodes if node.op == "Cast"),
    }
    quantised = any(word in op for op in count_ops(proto)[0] for word in _QUANTISED)
    return gate.rounding(sixteen_bit=bool(types & _SIXTEEN_BIT), quantised=quantised)


def _is_the_lowering(survey: Survey, plan: Plan) -> bool:
    lowering, ours = (
        {each.root: each.expr for each in patches} for patches in (lowering_of(survey, plan), plan.patches)
    )
    return lowering == ours


def _fused_back(plan: Plan, saved: Model, device: DeviceReport) -> dict[str, int]:
    """The activation kernels that ran although the saved file spells them out."""
    before, after = (Counter(device.kernels[side]) for side in ("original", "rewritten"))
    in_file = Counter[str]()
    for op, count in count_ops(saved.proto)[0].items():
        in_file[bare(op)] += count

    possible = Counter[str]()
    for each in plan.rewritten:
        result = each.expr and recognise(each.expr, 1e-9)
        if result and (kernel := contrib_op(result)):
            possible.update(["Gelu", "BiasGelu"] if bare(kernel.op) == "Gelu" else [bare(kernel.op)])
    rebuilt = (after - in_file) & possible
    if not rebuilt and before == after:
        rebuilt = Counter(bare(each.site.found) for each in plan.rewritten if each.site.carrier)
    return dict(rebuilt)


def _note_fallback(evidence: Evidence, plan: Plan) -> None:
    """New nodes are named after their site: `site`, `site/Mul`, `site/Mul_1`."""
    owners = evidence.on_cpu | {name.rpartition("/")[0] for name in evidence.on_cpu}
    if fallen := [each.site.name for each in plan.rewritten if each.site.root.name in owners]:
        assert evidence.device
        message = f"{len(fallen)} of the rewritten sites ran on the CPU, not on {evidence.device.provider}"
        evidence.warnings.append(Notice("cpu-fallback", f"{message}, first '{fallen[0]}'. Try another form."))
