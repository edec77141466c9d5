"""Decide what becomes of each site. A plan is plain data, and making one changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from act_rewrite.catalog import ACTIVATIONS
from act_rewrite.catalog.activation import Form
from act_rewrite.catalog.recognise import Match, recognise
from act_rewrite.expr.tree import Expr, nodes, ops
from act_rewrite.model.opsets import schema
from act_rewrite.model.types import Types
from act_rewrite.result import Status
from act_rewrite.rewriter import forms
from act_rewrite.rewriter.emit import Patch
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.fuse import FUSIBLE, fuse
from act_rewrite.rewriter.request import Request
from act_rewrite.rewriter.scales import fold_scales
from act_rewrite.rewriter.site import Refusal, Site

_HAVE_CONTRIB_OPS = {
    name for name, each in ACTIVATIONS.items() if any(form.name == "contrib" for form in each.forms)
}


@dataclass(frozen=True, eq=False)
class Decision:
    site: Site
    form_name: str | None = None
    form: Form | None = None
    expr: Expr | None = None
    """What the site will compute, if a form was chosen."""
    patch: Patch | None = None
    reason: str | None = None
    """Why the site is skipped."""
    asked: bool = True
    """Whether the request wanted something of this site."""

    @property
    def status(self) -> Status:
        return "skipped" if self.reason else "rewritten" if self.patch else "unchanged"

    @property
    def error(self) -> float:
        """The largest change in the site's result."""
        if not (self.patch and self.expr and self.site.match):
            return 0.0
        return self.site.match.error_of(self.expr)


@dataclass(frozen=True, eq=False)
class Plan:
    decisions: Sequence[Decision]
    """One for each site of the activations that the request concerns."""
    folds: Sequence[Patch] = ()

    @property
    def rewritten(self) -> list[Decision]:
        return [each for each in self.decisions if each.patch]

    @property
    def keeps_functions(self) -> bool:
        return not any(each.error for each in self.decisions)

    @property
    def patches(self) -> list[Patch]:
        return [*(each.patch for each in self.decisions if each.patch), *self.folds]


def plan(survey: Survey, request: Request) -> Plan:
    decisions = [_decide(site, request, survey.types) for site in survey.sites]
    folds = []
    if request.fold_scales:
        beside = (each.site for each in decisions if each.site.match and not request.excludes(each.site.name))
        folds = fold_scales(survey, beside, request.avoided)

    concerned = {each.site.activation.name for each in decisions if each.asked or request.searching}
    if request.portable:
        concerned |= _HAVE_CONTRIB_OPS
    return Plan([each for each in decisions if each.site.activation.name in concerned], folds)


def lowering_of(survey: Survey, original: Plan) -> list[Patch]:
    """The sites that a plan rewrites, each with its own function in primitive ops."""
    exact = Request(forms={}, site_forms={each.site.name: "exact" for each in original.rewritten})
    return plan(survey, exact).patches


def ops_of(site: Site) -> list[str]:
    """The ops that a site uses, with a standard one that is fused into a layer."""
    inside = (op for op in ops(site.spelling) if site.carrier and "." not in op)
    return list(dict.fromkeys([*(node.op for node in reversed(site.nodes)), *inside]))


def ops_with_fused(expr: Expr) -> list[str]:
    """The ops of an expression, with the activations that are fused into them."""
    return [
        *ops(expr),
        *(node.attributes["activation"] for node in nodes(expr) if "activation" in node.attributes),
    ]


def _decide(site: Site, request: Request, types: Types) -> Decision:
    opset = site.scope.opset
    named = request.site_forms.get(site.name) or request.forms.get(site.activation.name)
    avoid = bool(request.avoided.among(ops_of(site), opset))
    lower = request.portable and not all(schema(node.op, opset) for node in site.nodes)
    asked = bool(named or avoid or lower)
    may_fuse = (
        request.fuse
        and named != "keep"
        and not site.root.refers_to_caller
        and (asked or site.activation.name in FUSIBLE)
    )

    if site.match is None:
        return Decision(site, named, reason=site.obstacle, asked=asked)
    if named == "keep" or not (asked or may_fuse):
        return Decision(site, "keep", asked=asked)
    try:
        decision = Decision(site, "keep", asked=False)
        if asked:
            if named:
                choice = forms.named(site, site.match, named, types)
            elif avoid:
                choice = forms.avoiding(site, site.match, request.avoided, types)
            else:
                choice = forms.portable(site, site.match, types)
            decision = Decision(site, choice.form.name, choice.form, choice.expr, choice.patch)
        if may_fuse:
            decision = _fused(decision, site.match, request, types)
    except Refusal as refusal:
        decision = Decision(site, named, reason=str(refusal))
    if decision.asked and (reason := request.excludes(site.name)):
        return Decision(site, named, reason=reason)
    return decision


def _fused(decision: Decision, own: Match, request: Request, types: Types) -> Decision:
    """Fuse what the site is to compute. If it cannot be fused, a form that was asked for still stands."""
    site = decision.site
    wanted = recognise(decision.expr, 1e-9) if decision.expr and decision.error else own
    if site.carrier and not decision.asked:
        return replace(decision, form_name="fused", asked=True)
    try:
        patch = wanted and fuse(site, own, wanted, types, request.kernels)
        if patch and (blocking := request.avoided.among(ops_with_fused(patch.expr), site.scope.opset)):
            raise Refusal(f"{blocking[0]} is to be avoided")
    except Refusal:
        if decision.asked:
            return decision
        raise
    if not patch or not wanted or (decision.asked and request.avoided.among(ops_of(site), site.scope.opset)):
        return decision
    swap = decision.form if decision.error else None
    return Decision(site, "fused", swap, wanted.function, patch)
