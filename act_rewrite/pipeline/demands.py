"""The checks that need no runtime: named activations were found, and avoided ops are gone."""

from collections import Counter
from collections.abc import Iterator

from act_rewrite.model.model import Model
from act_rewrite.model.opsets import count_ops
from act_rewrite.result import Check
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.plan import Plan, ops_of
from act_rewrite.rewriter.request import Request


def check_found(survey: Survey, request: Request, plan: Plan) -> Iterator[Check]:
    for activation, form in request.forms.items():
        own = [each for each in plan.decisions if each.site.activation.name == activation]
        if taken := sum(each.status != "skipped" for each in own):
            yield Check(
                "no-match", f"{activation} sites", "pass", f"{taken} of {len(own)} can take '{form}'."
            )
            continue
        if own:
            message = (
                f"No {activation} site can take the form '{form}'. At '{own[0].site.name}': {own[0].reason}."
            )
        else:
            others = (
                ", ".join(Counter(site.activation.name for site in survey.sites)) or "no activation at all"
            )
            message = f"The model has no {activation} site. It has {others}."
        yield Check(
            "no-match", f"{activation} sites", "fail", f"{message} --allow-missing would accept that."
        )


def check_avoided(request: Request, plan: Plan, edited: Model) -> Iterator[Check]:
    if not request.avoided.names:
        return
    every, foreign = count_ops(edited.proto)
    left = Counter({op: count for op, count in every.items() if request.avoided.covers(op, op in foreign)})
    blocked: dict[str, str] = {}
    for each in plan.decisions:
        site = each.site
        uses = each.patch.ops if each.patch else ops_of(site)
        for op in request.avoided.among(uses, site.scope.opset):
            blocked.setdefault(
                op, f"At '{site.name}': {each.reason or f'the form {each.form_name!r} was asked for'}."
            )
            if site.carrier and not each.patch and op != site.root.op:
                left[op] += 1  # fused into a layer

    for op, count in left.most_common():
        cause = blocked.get(op, "No activation that can be rewritten accounts for it.")
        yield Check("avoided-op", f"no {op}", "fail", f"The avoided op {op} remains ({count}). {cause}")
    if not left:
        yield Check("avoided-op", "avoided ops", "pass", "No avoided op remains.")
