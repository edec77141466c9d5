"""Measure and gate any two models."""

from collections.abc import Iterator
from pathlib import Path

from act_rewrite import gate
from act_rewrite.errors import CannotMeasure
from act_rewrite.files import Footprint
from act_rewrite.measure.coverage import coverage
from act_rewrite.measure.establish import establish
from act_rewrite.measure.reference import try_model
from act_rewrite.measure.runner import Runner
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import foreign_ops
from act_rewrite.model.reader import read_model
from act_rewrite.model.scope import index_scopes
from act_rewrite.options import CompareOptions
from act_rewrite.pipeline import steps
from act_rewrite.pipeline.evidence import Evidence, Finding
from act_rewrite.pipeline.preflight import preflight
from act_rewrite.progress import Progress
from act_rewrite.result import Drift, Notice, Result
from act_rewrite.runtimes.worker import Worker


def run(
    first: Path, second: Path, options: CompareOptions, worker: Worker, progress: Progress, callers: Footprint
) -> Result:
    models = read_model(first), read_model(second)
    for model in models:
        index_scopes(model)  # refuses a graph that is invalid
    preflight(models, options, callers)
    evidence = Evidence().plus(_measure(*models, Runner(worker, options, progress), options))
    return Result(
        command="compare",
        model=str(first),
        other=str(second),
        remaining=foreign_ops(models[1].proto),
        **evidence.result_fields(),
    )


def _measure(first: Model, second: Model, runner: Runner, options: CompareOptions) -> Iterator[Finding]:
    reference = establish(runner, first, options, "first")
    yield from steps.describe_inputs(reference.samples, options)
    trial = try_model(reference, runner, second, "second", options.class_axes())
    yield from steps.describe_device(reference, trial)
    yield Drift(outputs=trial.outputs)
    yield from gate.judge(trial.outputs, options, None)
    if trial.extra_outputs:
        names = ", ".join(f"'{name}'" for name in trial.extra_outputs)
        yield Notice(
            "ungated-output", f"Only the second model has {names}, so nothing was compared with that."
        )
    yield from steps.note_quantisation(reference, trial)
    yield from steps.time_both(reference, trial, options)

    try:
        missed = [name for each in (reference, trial) for name in coverage(reference, each).branches_not_run]
    except CannotMeasure as obstacle:
        yield Notice("unexercised", f"It is not known which branches ran. {obstacle}")
    else:
        yield (drift := Drift(outputs=trial.outputs, branches_not_run=list(dict.fromkeys(missed))))
        yield from steps.note_branches(drift.branches_not_run)
