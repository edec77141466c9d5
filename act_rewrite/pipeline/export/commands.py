"""Rewrite or compare every model of an export, one in memory at a time."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from act_rewrite.errors import CannotMeasure, UsageError
from act_rewrite.files import Footprint, writing
from act_rewrite.model.mirror import check_destination, mirror, publish_folder
from act_rewrite.options import CompareOptions, Options, recast
from act_rewrite.pipeline import compare, rewrite
from act_rewrite.pipeline.export.chaining import Chain
from act_rewrite.pipeline.export.joining import check_found_somewhere, joined, with_checks
from act_rewrite.pipeline.export.members import Export, Member, export_of, files_of, is_a_model
from act_rewrite.pipeline.export.narrowing import check_names, narrowed
from act_rewrite.progress import Progress
from act_rewrite.result import Check, Notice, Result
from act_rewrite.rewriter.request import resolve_forms
from act_rewrite.runtimes.worker import Worker

_Options = TypeVar("_Options", bound=CompareOptions)

_NO_ENCODER = Notice(
    "no-encoder", "No encoder lies beside this decoder, so its drift is not measured end to end."
)


@dataclass(frozen=True, kw_only=True)
class _ForOneOfSeveral(Options):
    is_for_one_of_several: ClassVar[bool] = True


class _Tour(Generic[_Options]):
    """It keeps what the models that are done have to give to those that follow."""

    def __init__(
        self, export: Export, options: _Options, workers: Callable[[], Worker], progress: Progress
    ) -> None:
        self._export, self._options, self._workers, self._progress = export, options, workers, progress
        self._chain = Chain(options, workers)
        self._changed: dict[Path, Path] = {}
        self.results: dict[str, Result] = {}

    def visit(
        self,
        member: Member,
        new: Path,
        job: Callable[[_Options, Worker, Progress], Result],
        *,
        runs: bool = True,
    ) -> None:
        """After the `job`, the changed model is at `new`."""

        def progress(task: str, done: float = 0, total: float | None = None) -> None:
            self._progress(f"{member.name}: {task}", done, total)

        options, obstacles = narrowed(self._options, member, self._export), list[Check]()
        if member.encoder and runs:
            options = replace(options, dims={}, shapes={}, ranges={}, tokenizer=None, preprocessor=None)
            try:
                exact = any(
                    one.code == "accuracy-level" for each in self.results.values() for one in each.warnings
                )
                options = replace(
                    options, inputs=self._chain.samples(member, self._changed, progress, exact_products=exact)
                )
            except CannotMeasure as obstacle:
                options = replace(options, inputs=None)
                message = f"Its encoder could not feed it. {obstacle}"
                obstacles.append(Check(obstacle.code, "end to end", "inconclusive", message))
        with self._workers() as worker:
            if runs:
                worker.start_early()
            result = job(options, worker, progress)
        self._changed[member.path] = new
        result = with_checks(result, [*obstacles, *result.checks])
        self.results[member.name] = replace(result, warnings=list(self._warnings(member, result)))

    def _warnings(self, member: Member, result: Result) -> Iterator[Notice]:
        is_gated_later = member.path in self._export.encoders and self._options.drift_limits()
        yield from (each for each in result.warnings if not (each.code == "no-limit" and is_gated_later))
        if member.is_a_decoder and not member.encoder and result.drift:
            yield _NO_ENCODER


def rewrite_all(
    paths: Sequence[Path],
    options: Options,
    workers: Callable[[], Worker],
    progress: Progress,
    callers: Footprint,
) -> Result:
    resolve_forms(options)
    output = _output_for(paths, options)
    export = export_of(paths, options, output)
    _preflight(export, options, callers)
    if not options.dry_run:
        check_destination(output, callers + Footprint([*export.reads, *export.companions]))

    # A member saves nothing by itself: it is written into the mirror, and that is saved or not.
    tour = _Tour[Options](export, recast(options, _ForOneOfSeveral, dry_run=True), workers, progress)
    place = Path(tempfile.gettempdir(), "dry-run") if options.dry_run else output
    reports = {os.path.realpath(each.path) for each in callers.writes}
    copied = [each for each in export.companions if os.path.realpath(each) not in reports]
    with mirror(place, export.root, () if options.dry_run else copied) as folder:
        for member in export.members:
            with writing(output):
                (file := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            job = partial(rewrite.run_into, member.path, file, export.data_name(member), output / member.name)
            tour.visit(member, file, job, runs=options.verify)
        found = check_found_somewhere(tour.results.values(), options)
        result = Result(command="rewrite", model=str(export.root), **joined(tour.results, found))
        if options.dry_run or (result.failures and not options.keep_failed):
            return result
        publish_folder(folder, output)
    saved = [
        replace(each, output=str(output / name))
        for name, each in zip(tour.results, result.models, strict=True)
    ]
    return replace(result, output=str(output), models=saved)


def compare_all(
    first: Path,
    second: Path,
    options: CompareOptions,
    workers: Callable[[], Worker],
    progress: Progress,
    callers: Footprint,
) -> Result:
    """Models pair by their paths in the two folders."""
    export = export_of([first], options, second)
    others = {
        each.relative_to(second).as_posix(): each for each in files_of(second, first) if is_a_model(each)
    }
    twins = export_of([second], options, first).reads if others else []
    _preflight(export, options, callers + Footprint(twins))

    tour, findings = _Tour(export, options, workers, progress), list[Check | Notice]()
    for member in export.members:
        if twin := others.pop(member.name, None):
            tour.visit(member, twin, partial(compare.run, member.path, twin, callers=Footprint()))
        else:
            findings.append(Check("missing-model", member.name, "fail", f"{second} has no {member.name}."))
    if others:
        message = f"Only {second} has {', '.join(others)}, so nothing was compared with that."
        findings.append(Notice("ungated-output", message))
    return Result(command="compare", model=str(first), other=str(second), **joined(tour.results, findings))


def _output_for(paths: Sequence[Path], options: Options) -> Path:
    if options.output is not None:
        return Path(options.output)
    if not (options.dry_run or paths[0].is_dir()):
        raise UsageError("Several models need a folder to go to. Pass -o FOLDER.")
    folder = paths[0] if paths[0].name not in ("", "..") else Path(os.path.realpath(paths[0]))
    return folder.parent / f"{folder.name}.rewritten"


def _preflight(export: Export, options: CompareOptions, others: Footprint) -> None:
    check_names(export, options)
    (others + Footprint(export.reads)).check()
