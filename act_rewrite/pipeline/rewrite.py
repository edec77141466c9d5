"""The main job."""

from contextlib import ExitStack
from pathlib import Path

from act_rewrite.model.opsets import count_ops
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
from act_rewrite.result import Notice, Result, SiteTrace
from act_rewrite.rewriter import describe
from act_rewrite.rewriter.apply import apply
from act_rewrite.rewriter.find import survey
from act_rewrite.rewriter.plan import plan
from act_rewrite.rewriter.request import resolve, resolve_forms


def run(path: Path, options: Options, progress: Progress) -> Result:
    resolve_forms(options)
    model = read_model(path)
    output, protected = options.output_for(path), [*model.files, *options.input_files]
    if not options.dry_run:
        protected += check_output(model, output, protected)
    check_options(options, model, protected)

    progress("Finding activations")
    found = survey(model)
    request = resolve(options, found, searching=options.auto)
    evidence, baseline, searched, trace = Evidence(), None, None, None
    traces: dict[str, SiteTrace] = {}
    if options.auto:
        with evidence.as_far_as_possible():
            baseline = open_baseline(evidence, found, plan(found, request), options, progress)
            request, baseline, searched = search(found, request, baseline, options, output, progress)

    decided = plan(found, request)
    edited = apply(found, decided.patches)
    evidence.warnings += describe.notices(found, request, decided)
    evidence.checks += [] if options.allow_missing else check_found(found, request, decided)
    evidence.checks += check_avoided(request, decided, edited)
    if not options.verify and (options.drift_limits() or options.max_slowdown):
        evidence.warnings.append(Notice("unchecked", "The limits were not checked, because of --no-verify."))

    def is_wanted() -> bool:
        return not options.dry_run and (options.keep_failed or not evidence.failures)

    with ExitStack() as stack:
        # Once the gate has failed, there is still something to learn from a model that changed.
        measuring = (
            options.verify
            and (not evidence.failures or bool(decided.patches))
            and options.auto == bool(searched)
        )
        file = stack.enter_context(staged(edited, output, progress)) if is_wanted() else None
        if measuring:
            with evidence.as_far_as_possible():
                saved = read_model(file) if file else edited
                baseline = baseline or open_baseline(evidence, found, decided, options, progress)
                verify(evidence, baseline, found, decided, saved, options, progress)
                if options.trace:
                    traces = trace_sites(baseline, decided, saved)
                    trace = activation_share(baseline, found, decided, progress) if options.latency else None
        written = file is not None and is_wanted()
        if file and written:
            if searched and searched.config:
                write_config(searched.config, config_path(output), protected)
            publish(file, output)

    return Result(
        command="rewrite",
        verdict=evidence.verdict,
        model=str(path),
        output=str(output) if written else None,
        opset=found.scopes[0].opset,
        failures=evidence.failures,
        warnings=evidence.warnings,
        checks=evidence.checks,
        sites=[describe.site_report(each, traces.get(each.site.name)) for each in decided.decisions],
        folded_scales=len(decided.folds),
        remaining=dict(count_ops(edited.proto)[1].most_common()),
        seen=found.seen,
        device=evidence.device,
        inputs=evidence.inputs,
        drift=evidence.drift,
        latency=evidence.latency,
        trace=trace,
        search=searched,
        curves=describe.curves(decided, traces),
    )
