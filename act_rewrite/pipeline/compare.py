"""Measure and gate any two models."""

from pathlib import Path

from act_rewrite.measure.baseline import Baseline
from act_rewrite.model.opsets import foreign_ops
from act_rewrite.model.reader import read_model
from act_rewrite.model.scope import index_scopes
from act_rewrite.options import CompareOptions
from act_rewrite.pipeline.evidence import Evidence, check_options, measure, setup_for
from act_rewrite.progress import Progress
from act_rewrite.result import Result


def run(first: Path, second: Path, options: CompareOptions, progress: Progress) -> Result:
    reference, other = read_model(first), read_model(second)
    for model in (reference, other):
        index_scopes(model)  # refuses a graph that is invalid
    check_options(options, reference, [*reference.files, *other.files, *options.input_files])

    evidence = Evidence()
    with evidence.as_far_as_possible():
        baseline = Baseline(reference, setup_for(options), options, progress, "first")
        measure(evidence, baseline, other, options, None, progress, "second")
    return Result(
        command="compare",
        verdict=evidence.verdict,
        model=str(first),
        other=str(second),
        failures=evidence.failures,
        warnings=evidence.warnings,
        checks=evidence.checks,
        remaining=foreign_ops(other.proto),
        device=evidence.device,
        inputs=evidence.inputs,
        drift=evidence.drift,
        latency=evidence.latency,
    )
