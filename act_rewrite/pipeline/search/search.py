"""Run a search on some samples, confirm it on others, and give the account of it."""

from dataclasses import replace
from time import monotonic

from act_rewrite.measure.reference import Reference, Run
from act_rewrite.measure.runner import Runner
from act_rewrite.pipeline.basis import Basis, basis_for
from act_rewrite.pipeline.draft import Draft
from act_rewrite.pipeline.exercised import idle_approximations
from act_rewrite.pipeline.search import recipe
from act_rewrite.pipeline.search.arena import Arena
from act_rewrite.pipeline.search.entry import Entry
from act_rewrite.pipeline.search.ladder import Ladder
from act_rewrite.pipeline.targeting import listed
from act_rewrite.pipeline.targeting.verdict import Hearing
from act_rewrite.result import Search
from act_rewrite.rewriter.plan import form_name, plan
from act_rewrite.runtimes.protocol import Placement
from act_rewrite.targets import Listed


def search_here(draft: Draft, runner: Runner, target: Listed | None) -> tuple[Draft, Basis, Search]:
    """The best draft in onnxruntime, a basis that has every sample, and the report's account."""
    start = replace(draft.request, fuse=False)
    basis = basis_for(draft.survey, plan(draft.survey, replace(start, portable=True)), runner, draft.options)
    if basis.lowering:
        start = replace(start, portable=True)  # the original does not run, so no candidate may keep its ops
    arena = Arena(runner, basis.reference)
    if target:
        arena = replace(
            arena,
            rounding=listed.rounding_for(target, draft.original),
            count_lacking=lambda model: len(listed.objections(target, start.avoided, model)),
        )
    best, reference, account = _search(draft.asking(start), basis.reference, arena)
    return best, replace(basis, reference=reference), account


def search_on_target(draft: Draft, hearing: Hearing) -> tuple[Draft, Hearing, Search]:
    venue = hearing.venue
    original = (
        Run(venue.runner, draft.original, "original", Placement()) if hearing.report.original_runs else None
    )
    arena = Arena(venue.runner, original, venue.rounding_for(hearing.reference.model), is_onnxruntime=False)
    best, reference, account = _search(draft, hearing.reference, arena)
    return best, replace(hearing, reference=reference, asker=venue.asker(reference)), account


def _search(start: Draft, reference: Reference, arena: Arena) -> tuple[Draft, Reference, Search]:
    survey, options, started = start.survey, start.options, monotonic()
    searching, held_out, every = reference.samples.halves()
    ladder = Ladder(start, reference.on(searching), arena)
    ladder.climb()
    winner = ladder.confirm(reference.on(held_out or searching))
    reference = reference.on(every)

    # An approximation at a site that no sample reaches gained nothing, and nothing vouches for it.
    at_first = {each.site.name: form_name(each) or "keep" for each in ladder.first.plan.decisions}
    idle = [] if winner is ladder.first else idle_approximations(start.asking(winner.request), reference)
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
        best.site_forms != start.request.site_forms
        and not options.dry_run
        and recipe.write_config(settings, file)
    )
    account = Search(
        candidates=[each.report(chosen=each is winner) for each in ladder.entries],
        conclusion=" ".join(sentences),
        seconds=monotonic() - started,
        held_out=len(held_out) if held_out else 0,
        reproduce=["--config", str(file)] if as_file else recipe.arguments(settings),
        config=settings if as_file else None,
    )
    return start.asking(best), reference, account


def _conclusion(winner: Entry, ladder: Ladder) -> str:
    if not winner.eligible:
        return f"No candidate meets the limits. The nearest miss is: {winner.label}."
    if winner is not ladder.first:
        return f"The best candidate is: {winner.label}."
    if ladder.starts_changed:
        return "Nothing is faster than the forms that were asked for."
    return "Nothing is faster; the model is unchanged."
