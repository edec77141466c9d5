"""Run a search on some samples, confirm it on others, and give the account of it."""

from dataclasses import replace
from pathlib import Path
from time import monotonic

from act_rewrite.measure.baseline import Baseline, Samples
from act_rewrite.options import Options
from act_rewrite.pipeline.search import recipe
from act_rewrite.pipeline.search.entry import Entry
from act_rewrite.pipeline.search.ladder import Ladder
from act_rewrite.progress import Progress
from act_rewrite.result import Search
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.request import Request


def search(
    survey: Survey, request: Request, baseline: Baseline, options: Options, output: Path, progress: Progress
) -> tuple[Request, Baseline, Search]:
    """The best request, a baseline on samples that the search did not use, and the report's account."""
    started = monotonic()
    searching, held_out = _split(baseline.samples)
    ladder = Ladder(survey, replace(request, fuse=False), baseline.on(searching), options, progress)
    ladder.climb()
    fresh = baseline.on(held_out or searching)
    winner = ladder.confirm(fresh)

    sentences = [_conclusion(winner, ladder.first)]
    if ladder.ran_out:
        sentences.append("The time ran out first; raise --time-budget to try more.")
    if held_out is None:
        sentences.append("There were too few samples to hold any back for the final check.")
    settings = recipe.settings(winner.request, options)
    as_file = winner.request.site_forms != request.site_forms and not options.dry_run
    account = Search(
        candidates=[each.report(chosen=each is winner) for each in ladder.entries],
        conclusion=" ".join(sentences),
        seconds=monotonic() - started,
        held_out=len(held_out.items) if held_out else 0,
        reproduce=["--config", str(recipe.config_path(output))] if as_file else recipe.arguments(settings),
        config=settings if as_file else None,
    )
    return winner.request, fresh, account


def _split(samples: Samples) -> tuple[Samples, Samples | None]:
    """The samples to search on, and those held back. Generated ones are simply drawn anew."""
    count = len(samples.items)
    if samples.recipe:
        return samples, replace(samples, items=samples.recipe.samples(range(count, 2 * count)))
    if count < 2:
        return samples, None
    return replace(samples, items=samples.items[::2]), replace(samples, items=samples.items[1::2])


def _conclusion(winner: Entry, first: Entry) -> str:
    if not winner.eligible:
        return f"No candidate meets the limits. The nearest miss is: {winner.label}."
    if winner is not first:
        return f"The best candidate is: {winner.label}."
    if first.plan.patches:
        return "Nothing is faster than the forms that were asked for."
    return "Nothing is faster; the model is unchanged."
