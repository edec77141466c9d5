"""List what a model holds."""

from pathlib import Path

from act_rewrite.files import Footprint
from act_rewrite.model.opsets import foreign_ops
from act_rewrite.model.reader import read_model
from act_rewrite.model.scope import index_scopes
from act_rewrite.result import Result
from act_rewrite.rewriter.account import prospects
from act_rewrite.rewriter.describe import site_report
from act_rewrite.rewriter.find import survey
from act_rewrite.rewriter.lower import FirstPass


def run(path: Path, callers: Footprint) -> Result:
    model = read_model(path)
    (Footprint(model.files) + callers).check()
    scopes = index_scopes(model)
    found = survey(model, FirstPass(scopes, scopes))
    return Result(
        command="inspect",
        verdict="unchecked",
        model=str(path),
        opset=found.scopes[0].opset,
        sites=[site_report(site) for site in found.sites],
        lowerings=prospects(found),
        remaining=foreign_ops(model.proto),
        seen=found.seen,
    )
