"""A ladder: each candidate is the leader plus one move, and takes the lead by being measurably faster."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from act_rewrite import gate
from act_rewrite.measure.baseline import Baseline, Samples, Trial
from act_rewrite.measure.latency import BUDGET_SECONDS, SAME_WITHIN
from act_rewrite.measure.runtime import CannotMeasure
from act_rewrite.options import Options
from act_rewrite.pipeline.demands import check_avoided
from act_rewrite.pipeline.search import recipe
from act_rewrite.pipeline.search.moves import Move, moves
from act_rewrite.pipeline.verify import rounding_for
from act_rewrite.progress import Progress
from act_rewrite.result import Candidate, Latency, Search
from act_rewrite.rewriter.apply import apply
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.plan import Plan, plan
from act_rewrite.rewriter.request import Request

_INSTALMENT_SECONDS = 0.25
_INSTALMENTS = 10
_CONFIRMING_SHARE = 0.2  # of the time budget
_MOST_GROUPS = 12  # of sites, whose sensitivity is measured together


@dataclass(eq=False)
class _Entry:
    request: Request
    plan: Plan
    label: str
    outcome: str = ""
    eligible: bool = False
    rel_l2: float | None = None
    max_abs: float | None = None
    speed: tuple[float, float, float] | None = None
    """Time against the reference's: low, median, high."""


def search(
    survey: Survey, request: Request, baseline: Baseline, options: Options, output: Path, progress: Progress
) -> tuple[Request, Baseline, Search]:
    """The best request, a baseline on samples that the search did not use, and the account of it."""
    started = monotonic()
    searching, held_out = _split(baseline.samples)
    ladder = _Ladder(survey, replace(request, fuse=False), baseline.on(searching), options, progress)
    ladder.climb()
    final = baseline.on(held_out or searching)
    winner = ladder.confirm(final)

    settings = recipe.settings(winner.request, options)
    as_file = winner.request.site_forms != request.site_forms and not options.dry_run
    conclusion = ladder.conclusion(winner)
    if held_out is None:
        conclusion += " There were too few samples to hold any back for the final check."
    account = Search(
        candidates=[_candidate(each, each is winner) for each in ladder.entries],
        conclusion=conclusion,
        seconds=monotonic() - started,
        held_out=len(held_out.items) if held_out else 0,
        reproduce=["--config", str(recipe.config_path(output))] if as_file else recipe.arguments(settings),
        config=settings if as_file else None,
    )
    return winner.request, final, account


class _Ladder:
    def __init__(
        self, survey: Survey, start: Request, baseline: Baseline, options: Options, progress: Progress
    ) -> None:
        self._survey, self._start, self._baseline, self._options = survey, start, baseline, options
        self._progress, self._started = progress, monotonic()
        self._tried: set[object] = set()
        self._ran_out = False
        self.entries: list[_Entry] = []

        first = self._enter(start)
        assert first
        first.label = "as requested" if first.plan.patches else "original"
        self._leader = self._assess(first, baseline)
        first.speed = (1, 1, 1)
        if first.plan.patches:
            original = _Entry(start, Plan(()), "original", "not what was asked for", False, 0, 0, (1, 1, 1))
            self.entries.insert(0, original)
            latency = baseline.race(self._leader).run(4 * _INSTALMENT_SECONDS)
            first.speed = (latency.low, latency.ratio, latency.high)
        baseline.release()
        self._leaders = [first]

    def climb(self) -> None:
        options = self._options
        for move in moves(
            self._survey, self._start, approximate=bool(options.drift_limits()), contrib=options.fuse
        ):
            if not self._has_time():
                return
            leader = self._leaders[-1]
            request = move.on(leader.request)
            entry = self._challenge(replace(request, site_forms=self._without_mix(request, move)))
            if entry and entry.outcome == _FASTER_BUT_OVER and (mixed := self._mix(entry, move)):
                self._challenge(mixed)

    def confirm(self, fresh: Baseline) -> _Entry:
        """The latest leader that holds up with new sessions, new timings and new samples."""
        first, *later = self._leaders
        seconds = min(BUDGET_SECONDS, self._options.time_budget * _CONFIRMING_SHARE)
        for entry in reversed(later):
            self._progress(f"Confirming {entry.label}")
            with suppress(CannotMeasure):
                trial = self._assess(again := replace(entry), fresh)
                against = fresh.trial(apply(self._survey, first.plan.patches)) if first.plan.patches else None
                if again.eligible and (
                    not first.eligible or fresh.race(trial, against).run(seconds).verdict == "faster"
                ):
                    return entry
                entry.outcome = (
                    "not faster when timed again" if again.eligible else "over the limit on fresh inputs"
                )
        if first.eligible:
            return first
        misses = [each for each in self.entries if each.outcome in (_OVER, _FASTER_BUT_OVER)]
        return min(misses, key=lambda each: each.rel_l2 or 0, default=first)

    def conclusion(self, winner: _Entry) -> str:
        first = self._leaders[0]
        if not winner.eligible:
            text = f"No candidate meets the limits. The nearest miss is: {winner.label}."
        elif winner is not first:
            text = f"The best candidate is: {winner.label}."
        elif first.plan.patches:
            text = "Nothing is faster than the forms that were asked for."
        else:
            text = "Nothing is faster; the model is unchanged."
        return text + " The time ran out first; raise --time-budget to try more." * self._ran_out

    def _has_time(self) -> bool:
        budget = self._options.time_budget * (1 - _CONFIRMING_SHARE)
        elapsed = monotonic() - self._started
        self._progress("Searching", min(elapsed, budget), budget)
        self._ran_out = elapsed >= budget
        return not self._ran_out

    def _enter(self, request: Request) -> _Entry | None:
        """A new entry, unless another request has led to the same model."""
        decided = plan(self._survey, request)
        key = frozenset((each.root, each.expr) for each in decided.patches)
        if key in self._tried:
            return None
        self._tried.add(key)
        self.entries.append(entry := _Entry(request, decided, recipe.label(request, self._start)))
        return entry

    def _assess(self, entry: _Entry, baseline: Baseline) -> Trial:
        """Run an entry, and note its drift and whether the gate would pass it."""
        trial = baseline.trial(apply(self._survey, entry.plan.patches), "candidate")
        checks = list(gate.check_drift(trial.outputs, self._options, rounding_for(self._survey, entry.plan)))
        entry.rel_l2 = max((each.rel_l2 or 0.0 for each in trial.outputs), default=None)
        entry.max_abs = max((each.max_abs or 0.0 for each in trial.outputs), default=None)
        entry.eligible = all(check.outcome == "pass" for check in checks) and not self._blocked(entry)
        entry.outcome = (
            "within the limits" if entry.eligible else "uses an avoided op" if self._blocked(entry) else _OVER
        )
        return trial

    def _blocked(self, entry: _Entry) -> bool:
        if not entry.request.avoided.names:
            return False
        checks = check_avoided(entry.request, entry.plan, apply(self._survey, entry.plan.patches))
        return any(check.outcome != "pass" for check in checks)

    def _challenge(self, request: Request) -> _Entry | None:
        if (entry := self._enter(request)) is None:
            return None
        leader = self._leaders[-1]
        if self._blocked(entry):
            self.entries.remove(entry)
            return None
        try:
            trial = self._assess(entry, self._baseline)
            latency = None if _kernels(trial) == _kernels(self._leader) else self._race(trial)
        except CannotMeasure:
            entry.eligible, entry.outcome = False, "does not run"
            return entry

        assert leader.speed
        against = (latency.low, latency.ratio, latency.high) if latency else (1, 1, 1)
        entry.speed = _chained(leader.speed, against)
        is_faster = latency is not None and latency.verdict == "faster"
        if not entry.eligible:
            entry.outcome = _FASTER_BUT_OVER if is_faster else _OVER
        elif is_faster or not leader.eligible:
            entry.outcome, self._leader = "took the lead", trial
            self._leaders.append(entry)
        elif latency is None:
            entry.outcome = "the leader's kernels"
        else:
            entry.outcome = (
                "no faster than the leader" if latency.verdict == "same" else "slower than the leader"
            )
        return entry

    def _race(self, trial: Trial) -> Latency:
        """Time in instalments, and stop once the interval says whether the gain is worth having."""
        race = self._baseline.race(trial, self._leader)
        for _ in range(_INSTALMENTS):
            latency = race.run(_INSTALMENT_SECONDS)
            if not latency.low <= 1 - SAME_WITHIN <= latency.high or not self._has_time():
                break
        return latency

    def _without_mix(self, request: Request, move: Move) -> dict[str, str]:
        """A move to a form for all sites replaces an earlier mix of that activation."""
        own = {site.name for site in self._survey.sites if site.activation.name == move.activation}
        return {name: form for name, form in request.site_forms.items() if name not in own} | {
            **self._start.site_forms
        }

    def _mix(self, entry: _Entry, move: Move) -> Request | None:
        """Give the fast form to as many of the least sensitive sites as the limits allow."""
        leader, form = self._leaders[-1].request, move.form
        own = (each.site for each in entry.plan.rewritten if each.site.activation.name == move.activation)
        names = [site.name for site in own if site.name not in self._start.site_forms]
        if form is None or len(names) < 2:
            return None
        size = math.ceil(len(names) / _MOST_GROUPS)
        groups = [names[start : start + size] for start in range(0, len(names), size)]

        def at(chosen: list[list[str]]) -> _Entry:
            request = replace(
                leader, site_forms={**leader.site_forms, **{name: form for each in chosen for name in each}}
            )
            mixed = _Entry(request, plan(self._survey, request), "")
            if self._has_time():
                with suppress(CannotMeasure):
                    self._assess(mixed, self._baseline)
            return mixed

        alone = [(at([group]), group) for group in groups]
        tolerant = [
            group for each, group in sorted(alone, key=lambda pair: pair[0].rel_l2 or 0) if each.eligible
        ]
        best, fits, too_many = None, 0, len(tolerant) + 1
        while too_many - fits > 1:
            count = (fits + too_many) // 2
            if (mixed := at(tolerant[:count])).eligible:
                best, fits = mixed.request, count
            else:
                too_many = count
        return best


_OVER = "over the limit"
_FASTER_BUT_OVER = "faster, but over the limit"


def _split(samples: Samples) -> tuple[Samples, Samples | None]:
    """The samples to search on, and those held back. Generated ones are simply drawn anew."""
    count = len(samples.items)
    if samples.recipe:
        return samples, replace(samples, items=samples.recipe.samples(range(count, 2 * count)))
    if count < 2:
        return samples, None
    return replace(samples, items=samples.items[::2]), replace(samples, items=samples.items[1::2])


def _kernels(trial: Trial) -> Counter[tuple[str, str]]:
    return Counter((each.op, each.provider) for each in trial.session.kernels)


def _chained(
    first: tuple[float, float, float], second: tuple[float, float, float]
) -> tuple[float, float, float]:
    """The product of two ratios. Their errors are independent, and so add in quadrature."""
    ratio = first[1] * second[1]
    below, above = (
        math.hypot(math.log(first[end] / first[1]), math.log(second[end] / second[1])) for end in (0, 2)
    )
    return ratio * math.exp(-below), ratio, ratio * math.exp(above)


def _candidate(entry: _Entry, chosen: bool) -> Candidate:
    low, ratio, high = entry.speed or (None, None, None)
    return Candidate(
        label=entry.label,
        rel_l2=entry.rel_l2,
        max_abs=entry.max_abs,
        ratio=ratio,
        low=low,
        high=high,
        outcome=entry.outcome,
        chosen=chosen,
    )
