"""Measure one model against a baseline, and gather what the gate and the reports need."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from act_rewrite import gate
from act_rewrite.errors import UsageError
from act_rewrite.files import check_destination
from act_rewrite.measure.baseline import Baseline
from act_rewrite.measure.devices import choose_device
from act_rewrite.measure.inputs.files import save_samples
from act_rewrite.measure.latency import BUDGET_SECONDS
from act_rewrite.measure.runtime import CannotMeasure
from act_rewrite.measure.session import Setup
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import count_ops
from act_rewrite.names import unknown
from act_rewrite.options import CompareOptions
from act_rewrite.progress import Progress
from act_rewrite.result import Check, DeviceReport, Drift, InputReport, Latency, Notice, Verdict


@dataclass
class Evidence:
    """Filled in step by step, so that a run which cannot finish still reports what it learned."""

    checks: list[Check] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    device: DeviceReport | None = None
    inputs: InputReport | None = None
    drift: Drift | None = None
    latency: Latency | None = None
    on_cpu: set[str] = field(default_factory=set)
    """The nodes that another device left to the CPU."""

    @property
    def verdict(self) -> Verdict:
        return gate.verdict(self.checks, measured=self.drift is not None)

    @property
    def failures(self) -> list[Notice]:
        return [Notice(check.code, check.message) for check in self.checks if check.outcome != "pass"]

    @contextmanager
    def as_far_as_possible(self, if_it_does_not_load: str = "") -> Iterator[None]:
        try:
            yield
        except CannotMeasure as obstacle:
            message = f"{obstacle} {if_it_does_not_load * (obstacle.code == 'load')}".rstrip()
            self.checks.append(Check(obstacle.code, "measurement", "inconclusive", message))


def setup_for(options: CompareOptions) -> Setup:
    return Setup(choose_device(options), options.opt_level, options.threads)


def check_options(options: CompareOptions, reference: Model, protected: list[Path]) -> None:
    """Refuse, before any work is done, options that do not fit the model."""
    outputs = [each.name for each in reference.proto.graph.output]
    for by_output in options.drift_limits().values():
        for name in by_output:
            if name is not None and name not in outputs:
                raise unknown(name, outputs, "output")
    if options.save_inputs is not None:
        path = Path(options.save_inputs)
        if path.suffix.lower() == ".npz" or not path.is_dir():
            check_destination(path, protected)
        elif options.inputs is not None and path.resolve() == Path(options.inputs).resolve():
            raise UsageError(f"--save-inputs {path} would overwrite the inputs. Choose another path.")


def measure(
    evidence: Evidence,
    baseline: Baseline,
    model: Model,
    options: CompareOptions,
    respelling: gate.Rounding | None,
    progress: Progress,
    label: str = "rewritten",
) -> None:
    """Drift, then latency, each with its checks."""
    describe_inputs(evidence, baseline, options)
    if not options.latency:
        baseline.release()
    trial = baseline.trial(model, label)
    evidence.device, evidence.drift = baseline.device_report(trial), Drift(outputs=trial.outputs)
    evidence.on_cpu = trial.session.nodes_on_cpu() if len(evidence.device.nodes) > 1 else set()
    evidence.checks += gate.check_drift(trial.outputs, options, respelling)
    evidence.warnings += gate.drift_warnings(trial.outputs, options, respelling)
    if evidence.device.software:
        message = (
            "The GPU is emulated in software. Its arithmetic is a GPU's, "
            "and its timings say nothing about one."
        )
        evidence.warnings.append(Notice("software-adapter", message))
    if any("DynamicQuantize" in op for each in (baseline.model, model) for op in count_ops(each.proto)[0]):
        message = "The model quantises dynamically, which can amplify a small change a hundredfold."
        evidence.warnings.append(Notice("dynamic-quantisation", f"{message} Judge it on real inputs."))

    if options.latency:
        evidence.latency = baseline.race(trial).run(BUDGET_SECONDS, progress)
        if options.max_slowdown is not None:
            evidence.checks.append(gate.check_latency(evidence.latency, options.max_slowdown))
    baseline.release()


def describe_inputs(evidence: Evidence, baseline: Baseline, options: CompareOptions) -> None:
    evidence.inputs = baseline.samples.report()
    if options.save_inputs is not None:
        save_samples(baseline.samples.items, Path(options.save_inputs))
    if unused := baseline.samples.unused:
        evidence.warnings.append(
            Notice("unused-inputs", f"The model has no input for {', '.join(sorted(unused)[:8])}.")
        )
