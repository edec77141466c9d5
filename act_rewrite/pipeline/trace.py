"""Answer "which site did it?", in runs of their own: extra outputs undo fusions, so these are never timed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto

from act_rewrite.builder import Builder, Refusal
from act_rewrite.errors import CannotMeasure
from act_rewrite.expr.evaluate import Array, evaluate
from act_rewrite.expr.tree import X, call
from act_rewrite.measure import latency
from act_rewrite.measure.drift.tally import Tally
from act_rewrite.measure.reference import Reference, Run, race, record, run_sample
from act_rewrite.model.model import Model
from act_rewrite.pipeline.evidence import Finding, SiteTraces
from act_rewrite.pipeline.one_opset import at_one_opset
from act_rewrite.result import Notice, SiteTrace, Trace
from act_rewrite.rewriter.emit import Emitter, Names
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.forms import patch_for
from act_rewrite.rewriter.holding import held
from act_rewrite.rewriter.patch import Patch
from act_rewrite.rewriter.plan import Decision, Plan, Rewritten
from act_rewrite.rewriter.site import Site
from act_rewrite.runtimes.protocol import Placement

_MOST_POINTS = 4096


def trace(survey: Survey, plan: Plan, saved: Model, reference: Reference) -> Iterator[Finding]:
    """A trace explains the verdict and never changes it."""
    try:
        yield SiteTraces(_trace_sites(reference, survey, plan, saved))
    except CannotMeasure as obstacle:
        yield Notice("trace", f"The sites could not be traced. {obstacle}")
    yield _activation_share(reference, survey, plan)


def _trace_sites(reference: Reference, survey: Survey, plan: Plan, saved: Model) -> dict[str, SiteTrace]:
    """A trace for each site of the original's main graph."""
    known = survey.first_pass.before[0].defined
    in_main = (each for each in plan.decisions if each.site.match and each.site.scope.number == 0)
    traced = [each for each in in_main if known.issuperset((each.site.inputs[0], *each.site.root.outputs))]
    if not traced:
        return {}
    reference, saved, _ = at_one_opset(survey, reference, saved)
    original, inputs = _with_inputs_exposed(survey, reference.model, [each.site for each in traced])
    results = [each.site.root.outputs[0] for each in traced]
    runner, samples = reference.runner, reference.samples
    recorded = record(runner, _exposing(original, [*inputs, *results]), samples, "traced original").outputs
    session = runner.open(_exposing(saved, results), "traced rewritten")

    tallies = [Tally(name) for name in results]
    seen = [np.empty(0) for _ in traced]
    for number, sample in enumerate(samples):
        expected, actual = recorded[number], run_sample(runner, session, sample, number, len(samples))
        for tally in tallies:
            tally.add(expected[tally.name], actual[tally.name])
        seen = [
            _spread_of(np.append(x, _spread_of(expected[name]))) for x, name in zip(seen, inputs, strict=True)
        ]
    return {
        each.site.name: _summarise(each, x, tally)
        for each, tally, x in zip(traced, tallies, seen, strict=True)
        if x.size
    }


def _activation_share(reference: Reference, survey: Survey, plan: Plan) -> Trace:
    """Time the model with its activations deleted, which no rewrite can beat."""
    deletions = []
    for site in (each.site for each in plan.decisions):
        with suppress(Refusal):
            deletions += (
                [patch_for(site, site.match, call("Identity", X), survey.types)] if site.match else []
            )
    whole = (
        Run(reference.runner, survey.patched([]), "lowered", Placement()) if survey.is_changed else reference
    )
    bare = Run(reference.runner, survey.patched(deletions), "activation-free", Placement())
    try:
        timed = race(reference, whole, bare).run(latency.BUDGET_SECONDS, reference.runner.progress)
    except CannotMeasure:
        return Trace(activation_share=None)  # shapes that depend on values may not survive the deletion
    share, low, high = (max(0.0, 1 - each) for each in (timed.ratio, timed.high, timed.low))
    return Trace(activation_share=share, low=low, high=high)


def _with_inputs_exposed(survey: Survey, model: Model, sites: Sequence[Site]) -> tuple[Model, list[str]]:
    """A fused op keeps its activation's input to itself, so that input is computed again beside it."""
    model = model.copy()
    graph = model.proto.graph
    names = Names(name for node in graph.node for name in (node.name, *node.output))
    patches = []
    for site in sites:
        name = names.fresh(f"{site.name}/traced_input")
        root = replace(site.root, proto=NodeProto(output=[name]), outputs=(name,))
        if site.is_held:
            _, x = held(site.scope, site.root, survey.types)
        else:
            x = Builder(site.scope, survey.types).named(site.inputs[0], site.types)
        patches.append(Patch(site.scope, root, (x,)))
    emitter = Emitter(model, patches, names)
    graph.node.extend(node for each in patches for node in emitter.emit(each))
    return model, [each.root.outputs[0] for each in patches]


def _exposing(model: Model, names: Iterable[str]) -> Model:
    model = model.copy()
    present = {each.name for each in model.proto.graph.output}
    for name in names:
        if name not in present:
            model.proto.graph.output.add(name=name)
    return model


def _spread_of(values: Any) -> Array:
    """Evenly spaced order statistics, from the smallest finite value to the largest."""
    ordered = np.sort(values[np.isfinite(values)], axis=None).astype(np.float64)
    return np.asarray(ordered[np.linspace(0, ordered.size - 1, min(ordered.size, _MOST_POINTS)).astype(int)])


def _summarise(decision: Decision, x: Array, tally: Tally) -> SiteTrace:
    match, error = decision.site.match, 0.0
    if match and isinstance(decision, Rewritten) and decision.error:
        error = float(np.abs(evaluate(decision.expr, x) - evaluate(match.function, x)).max()) * abs(
            match.scale
        )
    return SiteTrace(low=float(x.min()), high=float(x.max()), local_error=error, rel_l2=tally.result().rel_l2)
