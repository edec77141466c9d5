"""The main job."""

from contextlib import nullcontext
from pathlib import Path

from act_rewrite.measure.baseline import Baseline
from act_rewrite.measure.runtime import CannotMeasure, contrib_ops
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import foreign_ops
from act_rewrite.model.reader import read_model
from act_rewrite.model.staging import check_output, publish, staged
from act_rewrite.options import Options
from act_rewrite.pipeline.demands import check_avoided, check_found
from act_rewrite.pipeline.evidence import Evidence, check_options
from act_rewrite.pipeline.search.recipe import config_path, write_config
from act_rewrite.pipeline.search.search import search
from act_rewrite.pipeline.trace import activation_share, trace_sites
from act_rewrite.pipeline.verify import open_baseline, verify
from act_rewrite.progress import Progress
from act_rewrite.result import Notice, Result, Search, SiteTrace, Trace
from act_rewrite.rewriter import describe
from act_rewrite.rewriter.apply import apply
from act_rewrite.rewriter.find import survey
from act_rewrite.rewriter.plan import Plan, plan
from act_rewrite.rewriter.request import Request, resolve, resolve_forms

_UNLOADABLE = "To save the rewrite without measuring it, pass --no-verify."


def run(path: Path, options: Options, progress: Progress) -> Result:
    resolve_forms(options)
    job = _Job(read_model(path), options, progress)
    request = resolve(options, job.survey, contrib_ops, searching=options.auto)
    if options.auto:
        request = job.search(request)
    decided = plan(job.survey, request)
    edited = apply(job.survey, decided.patches)
    job.check(request, decided, edited)

    with staged(edited, job.output, progress) if job.should_save else nullcontext() as file:
        job.measure(decided, read_model(file) if file and options.verify else edited)
        if file and job.should_save:
            publish(file, job.output)
    return job.result(decided, edited)


class _Job:
    """One run, and what it has learned so far."""

    def __init__(self, model: Model, options: Options, progress: Progress) -> None:
        self._options, self._progress = options, progress
        self.output = options.output_for(model.path)
        self._protected = [*model.files, *options.input_files]
        if not options.dry_run:
            self._protected += check_output(model, self.output, self._protected)
        check_options(options, model, self._protected)

        progress("Finding activations")
        self.survey = survey(model)
        self._evidence = Evidence()
        self._baseline: Baseline | None = None
        self._search: Search | None = None
        self._trace: Trace | None = None
        self._site_traces: dict[str, SiteTrace] = {}

    @property
    def should_save(self) -> bool:
        return not self._options.dry_run and (self._options.keep_failed or not self._evidence.failures)

    def search(self, request: Request) -> Request:
        with self._evidence.as_far_as_possible():
            baseline = self._open_baseline(plan(self.survey, request))
            request, self._baseline, self._search = search(
                self.survey, request, baseline, self._options, self.output, self._progress
            )
            if self._search.config:
                write_config(self._search.config, config_path(self.output), self._protected)
        return request

    def check(self, request: Request, decided: Plan, edited: Model) -> None:
        """All that can be said without running anything."""
        evidence, options = self._evidence, self._options
        evidence.warnings += describe.notices(self.survey, request, decided)
        evidence.checks += [] if options.allow_missing else check_found(self.survey, request, decided)
        evidence.checks += check_avoided(request, decided, edited)
        if not options.verify and (options.drift_limits() or options.max_slowdown):
            evidence.warnings.append(
                Notice("unchecked", "The limits were not checked, because of --no-verify.")
            )

    def measure(self, decided: Plan, saved: Model) -> None:
        """A model that has already failed is still worth measuring, if it changed at all."""
        evidence = self._evidence
        is_pointless = evidence.verdict == "inconclusive" or (evidence.failures and not decided.patches)
        if not self._options.verify or is_pointless:
            return
        with evidence.as_far_as_possible(_UNLOADABLE):
            baseline = self._baseline or self._open_baseline(decided)
            verify(evidence, baseline, self.survey, decided, saved, self._options, self._progress)
            if self._options.trace:
                self._follow_the_drift(baseline, decided, saved)

    def result(self, decided: Plan, edited: Model) -> Result:
        evidence = self._evidence
        return Result(
            command="rewrite",
            verdict=evidence.verdict,
            model=str(self.survey.model.path),
            output=str(self.output) if self.should_save else None,
            opset=self.survey.scopes[0].opset,
            failures=evidence.failures,
            warnings=evidence.warnings,
            checks=evidence.checks,
            sites=[
                describe.site_report(each, self._site_traces.get(each.site.name))
                for each in decided.decisions
            ],
            folded_scales=len(decided.folds),
            remaining=foreign_ops(edited.proto),
            seen=self.survey.seen,
            device=evidence.device,
            inputs=evidence.inputs,
            drift=evidence.drift,
            latency=evidence.latency,
            trace=self._trace,
            search=self._search,
            curves=describe.curves(decided, self._site_traces),
        )

    def _open_baseline(self, decided: Plan) -> Baseline:
        return open_baseline(self._evidence, self.survey, decided, self._options, self._progress)

    def _follow_the_drift(self, baseline: Baseline, decided: Plan, saved: Model) -> None:
        """A trace explains the verdict and never changes it."""
        try:
            self._site_traces = trace_sites(baseline, decided, saved)
        except CannotMeasure as obstacle:
            self._evidence.warnings.append(Notice("trace", f"The sites could not be traced. {obstacle}"))
        self._trace = activation_share(baseline, self.survey, decided, self._progress)
