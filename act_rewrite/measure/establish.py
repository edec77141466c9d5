"""Find samples on which a reference runs: the user's, or else the first guess that works."""

import time
from pathlib import Path

from act_rewrite.errors import CannotMeasure
from act_rewrite.measure.inputs.drawing import Drawer
from act_rewrite.measure.inputs.files import read_samples
from act_rewrite.measure.inputs.generate import Generator, Recipe
from act_rewrite.measure.inputs.spec import inputs_of
from act_rewrite.measure.reference import DoesNotRun, Reference, record
from act_rewrite.measure.runner import Runner
from act_rewrite.model.model import Model
from act_rewrite.options import InputOptions
from act_rewrite.runtimes.protocol import Refused

_GUESSING_SECONDS = 60


def establish(
    runner: Runner, model: Model, options: InputOptions, label: str, *, padded: bool = False
) -> Reference:
    if options.inputs is not None:
        samples = read_samples(Path(options.inputs), inputs_of(model.proto.graph), options.samples)
        return record(runner, model, samples, label)

    generator = Generator(model, options, padded=padded)
    recipes = generator.recipes()
    drawer = Drawer(runner, model, generator, label)
    failures: list[tuple[Recipe, str]] = []
    deadline = None
    for recipe in recipes:
        try:
            return record(runner, model, drawer.samples(recipe), label)
        except DoesNotRun as failure:
            failures.append((recipe, str(failure.refusal)))
        except Refused as refusal:
            failures.append((recipe, str(refusal)))
        deadline = deadline or time.monotonic() + _GUESSING_SECONDS
        if time.monotonic() > deadline:
            break
    (recipe, reason), *others = failures
    nor = f", nor on {len(others)} other guesses" if others else ""
    raise CannotMeasure(
        "run",
        f"The {label} model does not run on generated inputs ({recipe}){nor}: {reason}. {generator.advice()}",
    )
