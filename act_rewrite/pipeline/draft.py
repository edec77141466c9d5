"""A rewrite that is decided, and that nothing has measured."""

from dataclasses import dataclass, replace
from functools import cached_property

from act_rewrite.model.model import Model
from act_rewrite.model.scope import index_scopes
from act_rewrite.options import Options
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.kernels import Kernels
from act_rewrite.rewriter.lower import Wishes
from act_rewrite.rewriter.passes import prepare
from act_rewrite.rewriter.plan import Plan, plan
from act_rewrite.rewriter.request import Request, resolve


@dataclass(frozen=True, eq=False)
class Draft:
    options: Options
    wishes: Wishes
    survey: Survey
    request: Request

    @classmethod
    def of(cls, survey: Survey, wishes: Wishes, options: Options, kernels: Kernels) -> "Draft":
        request = resolve(
            options,
            survey,
            wishes.avoided,
            kernels,
            searching=options.auto,
            for_a_target=options.target is not None,
        )
        return cls(options, wishes, survey, request)

    @cached_property
    def plan(self) -> Plan:
        return plan(self.survey, self.request)

    @cached_property
    def model(self) -> Model:
        return self.survey.patched(self.plan.patches)

    @property
    def original(self) -> Model:
        return self.survey.original

    def asking(self, request: Request) -> "Draft":
        return Draft(self.options, self.wishes, self.survey, request)

    def wishing(self, wishes: Wishes) -> "Draft":
        """The same request, after another first pass."""
        survey = prepare(index_scopes(self.original), wishes, freeze=self.options.freeze_initializers)
        return Draft(self.options, wishes, survey, replace(self.request, avoided=wishes.avoided))
