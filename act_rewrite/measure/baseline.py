"""A reference model's inputs and outputs, against which other models are measured."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from act_rewrite.measure.devices import CPU
from act_rewrite.measure.drift import Outputs, drift
from act_rewrite.measure.inputs.files import convert, read_samples
from act_rewrite.measure.inputs.generate import Generator, Recipe
from act_rewrite.measure.inputs.spec import Sample, inputs_of
from act_rewrite.measure.latency import Race, Work
from act_rewrite.measure.runtime import CannotMeasure, RuntimeFailure, contained, onnxruntime
from act_rewrite.measure.session import Session, Setup
from act_rewrite.model.model import Model
from act_rewrite.options import InputOptions
from act_rewrite.progress import Progress
from act_rewrite.result import DeviceReport, InputReport, OutputDrift

_GUESSING_SECONDS = 60


@dataclass(frozen=True, eq=False)
class Samples:
    items: Sequence[Sample]
    recipe: Recipe | None = None
    """How they were generated, if they were."""
    source: Path | None = None
    unused: frozenset[str] = frozenset()
    """Names in the files that the model has no input for."""

    def report(self) -> InputReport:
        arrays = {
            name: [np.asarray(_first(each[name])) for each in self.items if name in each]
            for name in self.items[0]
        }
        return InputReport(
            generated=self.recipe is not None,
            source=None if self.source is None else str(self.source),
            seed=self.recipe.seed if self.recipe else None,
            samples=len(self.items),
            shapes={name: list(values[0].shape) for name, values in arrays.items()},
            ranges={
                name: [float(min(each.min() for each in values)), float(max(each.max() for each in values))]
                for name, values in arrays.items()
                if all(each.size and each.dtype != object for each in values)
            },
        )


@dataclass(frozen=True, eq=False)
class Trial:
    """Another model, which has run on a baseline's samples."""

    model: Model
    session: Session
    outputs: list[OutputDrift]


class Baseline:
    """Opening one runs the reference. Its session stays open, for timing, until `release`."""

    def __init__(
        self,
        model: Model,
        setup: Setup,
        inputs: InputOptions | Samples,
        progress: Progress,
        label: str = "original",
    ) -> None:
        self.model, self.setup, self._progress, self._label = model, setup, progress, label
        if isinstance(inputs, InputOptions) and inputs.inputs is not None:
            items, unused = read_samples(Path(inputs.inputs), inputs_of(model.proto.graph), inputs.samples)
            inputs = Samples(items, source=Path(inputs.inputs), unused=frozenset(unused))
        if isinstance(inputs, Samples):
            session = self._open(model, setup, label)
            self.samples, self.expected = inputs, list(self._run(session, inputs.items, label))
        else:
            session = self._guess_inputs(Generator(model, inputs))
        self.kernels = session.kernels
        self._session: Session | None = session

    def on(self, samples: Samples) -> "Baseline":
        """The same reference on other samples, which takes the place of this one in memory."""
        if samples is self.samples:
            return self
        self.release()
        return Baseline(self.model, self.setup, samples, self._progress, self._label)

    def release(self) -> None:
        """Free the reference, so that it is never in memory beside another model."""
        self._session = None

    def trial(self, model: Model, label: str = "rewritten") -> Trial:
        session = self._open(model, self.setup, label)
        device = self.setup.device.provider
        runs = self._run(session, self._feeds(model), label)
        outputs = drift(self.expected, (self._by_our_names(each) for each in runs))
        if device != CPU and session.kernels and all(each.provider != device for each in session.kernels):
            raise CannotMeasure(
                "device",
                f"No node of the {label} model ran on {device}. To measure on the CPU, pass --device cpu.",
            )
        return Trial(model, session, outputs)

    def outputs_of(self, model: Model, label: str) -> Iterator[Outputs]:
        return self._run(self._open(model, self.setup, label), self._feeds(model), label)

    def race(self, trial: Trial, against: Trial | None = None) -> Race:
        """A trial against another, by default the reference, warmed up on the first sample."""
        first = self._runner(*((against.model, against.session) if against else (self.model, self._session)))
        return Race(first, self._runner(trial.model, trial.session))

    def _runner(self, model: Model, session: Session | None) -> Work:
        # Random ops draw equal noise, and so do equal work, only in runs of equal number.
        if session is None or session.is_random or self.setup.device.drift_options:
            session = self._open(model, replace(self.setup, timed=True), "timed")
        with _timing():
            run = session.runner(self._feeds(model)[0])

        def work() -> None:
            try:
                run()
            except Exception:
                with _timing():  # entered only now, because it would cost more than a small model does
                    raise

        return work

    def device_report(self, trial: Trial) -> DeviceReport:
        device = self.setup.device
        return DeviceReport(
            provider=device.provider,
            name=device.name,
            software=device.software,
            options={**device.drift_options, **device.options},
            threads=self.setup.threads,
            opt_level=self.setup.opt_level,
            onnxruntime=onnxruntime().__version__,
            nodes=dict(Counter(each.provider for each in trial.session.kernels).most_common()),
            kernels={
                label: dict(Counter(each.op for each in kernels).most_common())
                for label, kernels in (("original", self.kernels), ("rewritten", trial.session.kernels))
            },
        )

    def _guess_inputs(self, generator: Generator) -> Session:
        recipes = generator.recipes()
        session = self._open(self.model, self.setup, self._label)
        deadline, failures = time.monotonic() + _GUESSING_SECONDS, list[tuple[Recipe, RuntimeFailure]]()
        for recipe in recipes:
            self._progress(f"Running the {self._label} model")
            try:
                items = recipe.samples(range(generator.count(recipe)))
                self.expected = [session.run(each) for each in items]
            except RuntimeFailure as failure:
                failures.append((recipe, failure))
                if time.monotonic() > deadline:
                    break
                continue
            self.samples = Samples(items, recipe)
            if failures and session.is_random:  # the failed runs used up random numbers
                del session
                session = self._open(self.model, self.setup, self._label)
                self.expected = list(self._run(session, items, self._label))
            return session
        recipe, first = failures[0]
        others = f", nor on {len(failures) - 1} other guesses" if len(failures) > 1 else ""
        raise CannotMeasure(
            "run",
            f"The {self._label} model does not run on generated inputs ({recipe}){others}: {first}. "
            f"{generator.advice()}",
        )

    def _open(self, model: Model, setup: Setup, label: str) -> Session:
        self._progress(f"Loading the {label} model")
        try:
            return Session(model, setup, profiled=not setup.timed)
        except RuntimeFailure as failure:
            raise CannotMeasure(
                "load",
                f"onnxruntime cannot load the {label} model on {setup.device.provider}: {failure}. "
                "Another --device may have the kernels.",
            ) from failure

    def _run(self, session: Session, samples: Sequence[Sample], label: str) -> Iterator[Outputs]:
        for number, sample in enumerate(samples):
            self._progress(f"Running the {label} model", number, len(samples))
            try:
                yield session.run(sample)
            except RuntimeFailure as failure:
                message = (
                    f"The {label} model does not run on sample {number}: {failure}. Check or pass --inputs."
                )
                raise CannotMeasure("run", message) from failure

    def _feeds(self, model: Model) -> list[Sample]:
        """The samples as another model takes them: it may have other float types, or other names."""
        ours, theirs = (inputs_of(each.proto.graph) for each in (self.model, model))
        if ours == theirs:
            return list(self.samples.items)
        required = [each for each in theirs if not each.has_default]
        source = _pair([each.name for each in required], [each.name for each in ours if not each.has_default])
        if missing := [each.name for each in required if source(each.name) not in self.samples.items[0]]:
            raise CannotMeasure(
                "inputs", f"{model.path} takes the input '{missing[0]}', which {self.model.path} lacks."
            )
        return [
            {
                each.name: sample[source(each.name)]
                if each.is_sequence
                else convert(sample[source(each.name)], each, model.path)
                for each in required
            }
            for sample in self.samples.items
        ]

    def _by_our_names(self, outputs: Outputs) -> Outputs:
        ours = _pair(list(outputs), list(self.expected[0]))
        return {ours(name): value for name, value in outputs.items()}


@contextmanager
def _timing() -> Iterator[None]:
    try:
        with contained():
            yield
    except RuntimeFailure as failure:
        raise CannotMeasure(
            "run", f"The models could not be timed: {failure}. Pass --no-latency."
        ) from failure


def _pair(theirs: list[str], ours: list[str]) -> Callable[[str], str]:
    """Values pair by name. They pair by position if the models have as many and share no name."""
    by_position = len(theirs) == len(ours) and set(theirs).isdisjoint(ours)
    renamed = dict(zip(theirs, ours, strict=True)) if by_position else {}
    return lambda name: renamed.get(name, name)


def _first(value: Any) -> Any:
    return (value[0] if value else []) if isinstance(value, list) else value
