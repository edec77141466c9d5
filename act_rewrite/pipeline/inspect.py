"""List what a model holds."""

from pathlib import Path

from act_rewrite.files import Footprint
from act_rewrite.model.opsets import foreign_ops
from act_rewrite.model.reader import read_model
from act_rewrite.result import Result
from act_rewrite.rewriter.describe import site_report
from act_rewrite.rewriter.find import survey
from act_rewrite.rewriter.plan import Decision


def run(path: Path, callers: Footprint) -> Result:
    model = read_model(path)
    (Footprint(model.files) + callers).check()
    found = survey(model)
    return Result(
        command="inspect",
        verdict="unchecked",
        model=str(path),
        opset=found.scopes[0].opset,
        sites=[site_report(Decision(site, reason=site.obstacle)) for site in found.sites],
        remaining=foreign_ops(found.model.proto),
        seen=found.seen,
    )
