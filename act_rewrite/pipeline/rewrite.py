"""The main job."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from act_rewrite.errors import CannotMeasure
from act_rewrite.files import Destination, Footprint
from act_rewrite.measure.coverage import Coverage
from act_rewrite.measure.runner import Runner
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import foreign_ops
from act_rewrite.model.reader import read_model
from act_rewrite.model.scope import index_scopes
from act_rewrite.model.staging import folder_made, output_files, publish, staged
from act_rewrite.options import Options
from act_rewrite.pipeline.basis import Basis, basis_for
from act_rewrite.pipeline.evidence import Evidence, Finding, SiteTraces, stopped_by
from act_rewrite.pipeline.fusing import kernels_for
from act_rewrite.pipeline.opset import check_opset, require_known
from act_rewrite.pipeline.preflight import preflight
from act_rewrite.pipeline.requests_met import check_avoided, check_found, note_remaining
from act_rewrite.pipeline.search.recipe import config_path
from act_rewrite.pipeline.search.search import search
from act_rewrite.pipeline.trace import trace
from act_rewrite.pipeline.verify import verify
from act_rewrite.progress import Progress
from act_rewrite.result import Notice, Result
from act_rewrite.rewriter import describe
from act_rewrite.rewriter.account import lowering_reports, note_declarations
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.kernels import release_needed
from act_rewrite.rewriter.lower import Wishes
from act_rewrite.rewriter.passes import prepare
from act_rewrite.rewriter.plan import Plan, plan
from act_rewrite.rewriter.request import Request, filters_of, resolve, resolve_forms
from act_rewrite.rewriter.selecting import resolve_avoided
from act_rewrite.runtimes.worker import Lost, Worker


@dataclass(frozen=True, eq=False)
class _Job:
    """What is to be done, once any search is over."""

    survey: Survey
    request: Request
    plan: Plan
    asked_to_approximate: bool
    """Whether the user's own options change a function, whatever a search added."""
    basis: Basis | None = None
    evidence: Evidence = Evidence()  # noqa: RUF009 (it is immutable)


def run(path: Path, options: Options, worker: Worker, progress: Progress, callers: Footprint) -> Result:
    resolve_forms(options)
    model, output = read_model(path), options.output_for(path)
    with folder_made(output.parent) if options.output_is_a_folder and not options.dry_run else nullcontext():
        preflight([model], options, Footprint(writes=_destinations(model, output, options)) + callers)
        progress("Finding activations")
        scopes = index_scopes(model)
        avoided = resolve_avoided(options.avoid, scopes, lambda: _runtime_ops(worker))
        require_known(options.opset, scopes[0].opset, model)
        wishes = Wishes(avoided, filters_of(options), options.opset)
        found = prepare(scopes, wishes, freeze=options.freeze_initializers)
        in_int8 = any(each.may_compute_in_int8 for each in found.first_pass.lowered)
        runner = Runner(worker, options, progress, exact_products=in_int8)
        request = resolve(options, found, avoided, kernels_for(options, runner), searching=options.auto)
        return _carry_out(_decide(found, request, runner, options), runner, options)


def _destinations(model: Model, output: Path, options: Options) -> list[Destination]:
    if options.dry_run:
        return []
    files = [Destination("--output", each) for each in output_files(model, output)]
    return [*files, Destination("--auto", config_path(output))] if options.auto else files


def _runtime_ops(worker: Worker) -> set[str]:
    with suppress(CannotMeasure, Lost):
        return set(worker.call("ops"))
    return set()


def _decide(found: Survey, request: Request, runner: Runner, options: Options) -> _Job:
    asked = plan(found, request)
    approximate = not asked.keeps_functions
    if not options.auto:
        return _Job(found, request, asked, approximate)
    try:
        request, basis, account = search(found, request, runner, options)
    except (CannotMeasure, MemoryError) as obstacle:
        return _Job(found, request, asked, approximate, evidence=Evidence((stopped_by(obstacle),)))
    return _Job(found, request, plan(found, request), approximate, basis, Evidence((account,)))


def _carry_out(job: _Job, runner: Runner, options: Options) -> Result:
    edited, output = job.survey.patched(job.plan.patches), options.output_for(job.survey.original.path)
    evidence = job.evidence.plus(_check_without_running(job, edited, options))

    def should_save() -> bool:
        return not options.dry_run and (options.keep_failed or not evidence.failures)

    # A model that has already failed is still worth measuring, if it changed at all and is legal.
    is_illegal = any(each.code == "opset" for each in evidence.failures)
    is_pointless = is_illegal or bool(
        job.evidence.failures or (evidence.failures and edited is job.survey.original)
    )
    with staged(edited, output, runner.progress) if should_save() else nullcontext() as file:
        if options.verify and not is_pointless:
            evidence = evidence.plus(_measure(job, read_model(file) if file else edited, runner, options))
        if file and should_save():
            publish(file, output)
    return _result(job, edited, evidence, output if should_save() else None)


def _check_without_running(job: _Job, edited: Model, options: Options) -> Iterator[Finding]:
    yield from note_declarations(job.survey)
    yield from describe.notices(job.survey, job.request, job.plan)
    if not options.allow_missing:
        yield from check_found(job.survey, job.request, job.plan)
    yield from check_avoided(job.survey, job.request, job.plan, edited)
    yield from check_opset(
        job.survey, job.plan, edited, Wishes(job.request.avoided, job.request.filters, options.opset)
    )
    yield from note_remaining(job.request, edited)
    if not options.verify and (options.drift_limits() or options.max_slowdown):
        yield Notice("unchecked", "The limits were not checked, because of --no-verify.")


def _measure(job: _Job, saved: Model, runner: Runner, options: Options) -> Iterator[Finding]:
    try:
        basis = job.basis or basis_for(job.survey, job.plan, runner, options)
        yield from verify(
            job.survey, job.plan, saved, basis, options, asked_to_approximate=job.asked_to_approximate
        )
    except CannotMeasure as obstacle:
        if obstacle.code != "load":
            raise
        advice = "To save the rewrite without measuring it, pass --no-verify."
        raise CannotMeasure(obstacle.code, f"{obstacle} {advice}") from obstacle
    if options.trace:
        yield from trace(job.survey, job.plan, saved, basis.reference)


def _result(job: _Job, edited: Model, evidence: Evidence, output: Path | None) -> Result:
    traces = (evidence.latest(SiteTraces) or SiteTraces({})).by_name
    ran = (evidence.latest(Coverage) or Coverage()).ran
    return Result(
        command="rewrite",
        model=str(job.survey.original.path),
        output=None if output is None else str(output),
        opset=job.survey.first_pass.before[0].opset,
        sites=[
            describe.decision_report(each, traces.get(each.site.name), ran.get(each.site.name))
            for each in job.plan.decisions
        ],
        lowerings=lowering_reports(job.survey, job.request.avoided),
        folded_scales=len(job.plan.folds),
        remaining=foreign_ops(edited.proto),
        seen=job.survey.seen,
        curves=describe.curves(job.plan, traces),
        needs_onnxruntime=release_needed(job.plan.patches),
        **evidence.result_fields(),
    )
