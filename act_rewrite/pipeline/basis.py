"""What a rewrite is measured against."""

from dataclasses import dataclass

from act_rewrite.errors import CannotMeasure
from act_rewrite.measure.establish import establish
from act_rewrite.measure.reference import Reference
from act_rewrite.measure.runner import Runner
from act_rewrite.options import InputOptions
from act_rewrite.rewriter.apply import apply
from act_rewrite.rewriter.emit import Patch
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.plan import Plan, lowering_of


@dataclass(frozen=True, eq=False)
class Basis:
    reference: Reference
    lowering: tuple[Patch, ...] = ()
    """If the runtime cannot run the original: the patches that made the reference from it."""

    def is_the_result_of(self, plan: Plan) -> bool:
        ours, theirs = (
            {each.root: each.expr for each in patches} for patches in (self.lowering, plan.patches)
        )
        return bool(ours) and ours == theirs


def basis_for(survey: Survey, plan: Plan, runner: Runner, options: InputOptions) -> Basis:
    """The original or, where the runtime cannot run that, its exact lowering at the plan's sites."""
    try:
        return Basis(establish(runner, survey.model, options, "original"))
    except CannotMeasure as obstacle:
        if obstacle.code not in ("load", "run") or not (lowering := lowering_of(survey, plan)):
            raise
        refusal = obstacle
    try:
        return Basis(establish(runner, apply(survey, lowering), options, "exactly lowered"), tuple(lowering))
    except CannotMeasure as obstacle:
        got_further = obstacle.code not in ("load", refusal.code)
        raise (obstacle if got_further else refusal) from None
