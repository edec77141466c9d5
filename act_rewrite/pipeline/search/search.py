"""Run a search on some samples, confirm it on others, and give the account of it."""

from dataclasses import replace
from time import monotonic

from act_rewrite.measure.runner import Runner
from act_rewrite.options import Options
from act_rewrite.pipeline.basis import Basis, basis_for
from act_rewrite.pipeline.search import recipe
from act_rewrite.pipeline.search.entry import Entry
from act_rewrite.pipeline.search.ladder import Ladder
from act_rewrite.pipeline.verify import idle_approximations
from act_rewrite.result import Search
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.plan import form_name, plan
from act_rewrite.rewriter.request import Request


def search(
    survey: Survey, request: Request, runner: Runner, options: Options
) -> tuple[Request, Basis, Search]:
    """The best request, a basis that has every sample, and the report's account."""
    start = replace(request, fuse=False)
    basis = basis_for(survey, plan(survey, replace(start, portable=True)), runner, options)
    if basis.lowering:
        start = replace(start, portable=True)  # the original does not run, so no candidate may keep its ops

    started = monotonic()
    searching, held_out, every = basis.reference.samples.halves()
    ladder = Ladder(survey, start, basis.reference.on(searching), options)
    ladder.climb()
    winner = ladder.confirm(basis.reference.on(held_out or searching))
    basis = replace(basis, reference=basis.reference.on(every))

    # An approximation at a site that no sample reaches gained nothing, and nothing vouches for it.
    at_first = {each.site.name: form_name(each) or "keep" for each in ladder.first.plan.decisions}
    idle = [] if winner is ladder.first else idle_approximations(survey, winner.plan, basis.reference)
    best = replace(
        winner.request, site_forms={**winner.request.site_forms, **{name: at_first[name] for name in idle}}
    )

    sentences = [_conclusion(winner, ladder)]
    if idle:
        sentences.append("Sites that no sample reached were left out of it.")
    if ladder.ran_out:
        sentences.append("The time ran out first; raise --time-budget to try more.")
    if held_out is None:
        sentences.append("There were too few samples to hold any back for the final check.")
    settings = recipe.settings(best, survey, options)
    file = recipe.config_path(options.output_for(survey.original.path))
    as_file = (
        best.site_forms != request.site_forms and not options.dry_run and recipe.write_config(settings, file)
    )
    account = Search(
        candidates=[each.report(chosen=each is winner) for each in ladder.entries],
        conclusion=" ".join(sentences),
        seconds=monotonic() - started,
        held_out=len(held_out) if held_out else 0,
        reproduce=["--config", str(file)] if as_file else recipe.arguments(settings),
        config=settings if as_file else None,
    )
    return best, basis, account


def _conclusion(winner: Entry, ladder: Ladder) -> str:
    if not winner.eligible:
        return f"No candidate meets the limits. The nearest miss is: {winner.label}."
    if winner is not ladder.first:
        return f"The best candidate is: {winner.label}."
    if ladder.starts_changed:
        return "Nothing is faster than the forms that were asked for."
    return "Nothing is faster; the model is unchanged."
