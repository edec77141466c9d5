"""The checks that need no runtime: named activations and sites took their forms, and avoided ops are gone."""

from collections import Counter
from collections.abc import Iterator

from act_rewrite.model.model import Model
from act_rewrite.model.opsets import count_ops
from act_rewrite.model.walk import all_nodes, op_name
from act_rewrite.result import Check
from act_rewrite.rewriter.carriers import CARRIERS
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.plan import Plan, ops_of
from act_rewrite.rewriter.request import Request

_WAY_ROUND = "--allow-missing would accept that."


def check_found(survey: Survey, request: Request, plan: Plan) -> Iterator[Check]:
    for activation, form in request.forms.items():
        own = [each for each in plan.decisions if each.site.activation.name == activation]
        name = f"{activation} sites"
        if taken := sum(each.status != "skipped" for each in own):
            yield Check("no-match", name, "pass", f"{taken} of {len(own)} can take '{form}'.")
        elif own:
            message = (
                f"No {activation} site can take the form '{form}'. At '{own[0].site.name}': {own[0].reason}."
            )
            yield Check("no-match", name, "fail", f"{message} {_WAY_ROUND}")
        else:
            others = (
                ", ".join(Counter(site.activation.name for site in survey.sites)) or "no activation at all"
            )
            yield Check(
                "no-match", name, "fail", f"The model has no {activation} site. It has {others}. {_WAY_ROUND}"
            )

    for each in plan.decisions:
        if (form := request.site_forms.get(each.site.name, "keep")) != "keep" and each.reason:
            message = f"The site '{each.site.name}' cannot take the form '{form}': {each.reason}."
            yield Check("no-match", f"site {each.site.name}", "fail", f"{message} {_WAY_ROUND}")


def check_avoided(request: Request, plan: Plan, edited: Model) -> Iterator[Check]:
    if not request.avoided.names:
        return
    every, foreign = count_ops(edited.proto)
    every.update(_fused_activations(edited))
    left = Counter({op: count for op, count in every.items() if request.avoided.covers(op, op in foreign)})
    blocked: dict[str, str] = {}
    for each in plan.decisions:
        cause = each.reason or f"the form '{each.form_name}' was asked for"
        for op in request.avoided.among(
            each.patch.ops if each.patch else ops_of(each.site), each.site.scope.opset
        ):
            blocked.setdefault(op, f"At '{each.site.name}': {cause}.")

    for op, count in left.most_common():
        cause = blocked.get(op, "No activation that can be rewritten accounts for it.")
        yield Check("avoided-op", f"no {op}", "fail", f"The avoided op {op} remains ({count}). {cause}")
    if not left:
        yield Check("avoided-op", "avoided ops", "pass", "No avoided op remains.")


def _fused_activations(model: Model) -> Iterator[str]:
    for node in all_nodes(model.proto):
        if op_name(node) in CARRIERS:
            yield from (
                each.s.decode(errors="replace") for each in node.attribute if each.name == "activation"
            )
