"""Start a command. The runtime's process comes first, so that its imports overlap those of the rest."""

from pathlib import Path

from act_rewrite.files import Footprint
from act_rewrite.options import CompareOptions, Options
from act_rewrite.progress import Progress
from act_rewrite.result import Result
from act_rewrite.runtimes.worker import Worker


def rewrite(model: Path, options: Options, progress: Progress, callers: Footprint) -> Result:
    """`callers` are the files that the caller has read and will write."""
    with Worker() as worker:
        if options.verify:
            worker.start_early()
        from act_rewrite.pipeline.rewrite import run

        return run(model, options, worker, progress, callers)


def compare(
    first: Path, second: Path, options: CompareOptions, progress: Progress, callers: Footprint
) -> Result:
    with Worker() as worker:
        worker.start_early()
        from act_rewrite.pipeline.compare import run

        return run(first, second, options, worker, progress, callers)


def inspect(model: Path, options: CompareOptions, progress: Progress, callers: Footprint) -> Result:
    with Worker() as worker:
        if options.target is not None:
            worker.start_early()
        from act_rewrite.pipeline.inspect import run

        return run(model, options, worker, progress, callers)
