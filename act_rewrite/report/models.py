"""The report's table of the models of an export."""

from pathlib import Path

from act_rewrite.names import is_cache
from act_rewrite.report.section import Section
from act_rewrite.report.text import number
from act_rewrite.result import Result


def models_section(result: Result) -> Section:
    rows = [
        (
            Path(each.model).relative_to(result.model).as_posix(),
            each.verdict.upper(),
            _drift(each),
            f"{each.latency.ratio:.3f}" if each.latency else "-",
        )
        for each in result.models
    ]
    return Section("Models", (), ("model", "verdict", "rel L2", "time"), rows, len(rows))


def _drift(result: Result) -> str:
    """Of its worst main output."""
    outputs = result.drift.outputs if result.drift else ()
    main = [each for each in outputs if not is_cache(each.name)] or outputs
    return number(max((each.rel_l2 for each in main if each.rel_l2 is not None), default=None))
