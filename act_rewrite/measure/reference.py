"""Record what a reference model gives on some samples, and hold other models to that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from act_rewrite.errors import CannotMeasure
from act_rewrite.measure.drift.comparison import Comparison
from act_rewrite.measure.drift.layout import layouts_of, named_sizes
from act_rewrite.measure.inputs.feeds import Feeder, renaming
from act_rewrite.measure.inputs.samples import Samples
from act_rewrite.measure.latency import Race
from act_rewrite.measure.runner import Runner, Session
from act_rewrite.measure.spool import Spool
from act_rewrite.model.model import Model
from act_rewrite.result import OutputDrift
from act_rewrite.runtimes.protocol import CPU, Placement, Refused, Values

_LARGE_OUTPUTS = 1 << 26


class DoesNotRun(CannotMeasure):
    """A model refuses a sample, which other samples may cure."""

    def __init__(self, label: str, number: int, refusal: Refused) -> None:
        message = f"The {label} model does not run on sample {number}: {refusal}. Check or pass --inputs."
        super().__init__("run", message)
        self.refusal = refusal


@dataclass(frozen=True, eq=False)
class Run:
    """A model that has run on a runtime."""

    runner: Runner
    model: Model
    label: str
    placement: Placement


@dataclass(frozen=True, eq=False)
class Reference(Run):
    samples: Samples
    outputs: Spool

    def on(self, samples: Samples) -> "Reference":
        return self if samples is self.samples else record(self.runner, self.model, samples, self.label)


@dataclass(frozen=True, eq=False)
class Trial(Run):
    outputs: Sequence[OutputDrift]
    extra_outputs: Sequence[str]
    """Those that the reference lacks."""


def record(runner: Runner, model: Model, samples: Samples, label: str) -> Reference:
    session, count = runner.open(model, label), len(samples)
    outputs = Spool(run_sample(runner, session, samples[n], n, count) for n in range(count))
    placement = runner.placement(session)
    if outputs.bytes_each > _LARGE_OUTPUTS:
        runner.close(session)  # it would hold on to the memory of its outputs while others are compared
    return Reference(runner, model, label, placement, samples, outputs)


def try_model(
    reference: Reference, runner: Runner, model: Model, label: str, class_axes: Mapping[str | None, int]
) -> Trial:
    """`runner` need not be the reference's."""
    feed, samples = Feeder(reference.model, model), reference.samples
    comparison = Comparison(layouts_of(reference.model, class_axes))
    session = runner.open(model, label)
    for number, sample in enumerate(samples):
        actual = run_sample(runner, session, feed(sample), number, len(samples))
        actual = as_the_reference_names_them(reference, model, actual)
        comparison.add(reference.outputs[number], actual, named_sizes(reference.model, sample))
        del actual  # before the next arrives

    placement, provider = runner.placement(session), runner.device.provider
    if provider != CPU and placement.kernels and all(each.provider != provider for each in placement.kernels):
        advice = "" if runner.device.tells_placement else " To measure on the CPU, pass --device cpu."
        raise CannotMeasure("device", f"No node of the {label} model ran on {provider}.{advice}")
    ours = {each.name for each in reference.model.proto.graph.output}
    extra = [name for name, our_name in _our_names(reference, model).items() if our_name not in ours]
    return Trial(runner, model, label, placement, comparison.result(), extra)


def as_the_reference_names_them(reference: Reference, model: Model, outputs: Values) -> Values:
    our_names = _our_names(reference, model)
    return {our_names[name]: value for name, value in outputs.items()}


def _our_names(reference: Reference, model: Model) -> dict[str, str]:
    ours, theirs = ([each.name for each in one.proto.graph.output] for one in (reference.model, model))
    return renaming(theirs, ours)


def race(reference: Reference, first: Run, second: Run) -> Race:
    """Two models, warmed up on the reference's first sample."""
    timers = [
        each.runner.timer(
            each.runner.open(each.model, each.label, timed=True),
            Feeder(reference.model, each.model)(reference.samples[0]),
        )
        for each in (first, second)
    ]
    return Race(timers[0], timers[1])


def run_sample(runner: Runner, session: Session, sample: Values, number: int, count: int) -> Values:
    runner.progress(f"Running the {session.label} model", number, count)
    try:
        return runner.run(session, sample)
    except Refused as refusal:
        raise DoesNotRun(session.label, number, refusal) from refusal
