"""The report's table of drift: the main outputs first, and the worst of those at the top."""

from collections.abc import Iterator, Sequence

from act_rewrite.names import is_cache
from act_rewrite.report.section import FEW_ROWS, Section
from act_rewrite.report.text import cosine, counted, number, percent, shortened
from act_rewrite.result import Drift, OutputDrift

_HEADER = ("output", "max abs", "mean abs", "rel L2", "cosine", "top-1")


def drift_section(drift: Drift, samples: int, complete: bool) -> Section:
    plain = {each.name: each for each in drift.unoptimised or ()}
    rows: list[tuple[str, ...]] = []
    for label, output in _labelled(drift.outputs, complete):
        rows.append((label, *_figures(output, samples)))
        if output.unpadded:
            rows.append(("(without padding)", *_figures(output.unpadded, samples)))
        if output.same_inputs and not is_cache(output.name):
            rows.append(("(this model alone)", *_figures(output.same_inputs, samples)))
        if output.name in plain and _figures(plain[output.name], 1) != _figures(output, 1):
            rows.append(("(optimisation off)", *_figures(plain[output.name], samples)))
    header = (*_HEADER, "worst sample") if samples > 1 else _HEADER
    return Section("Drift", list(_notes(drift, complete)), header, rows, most_rows=FEW_ROWS)


def _labelled(outputs: Sequence[OutputDrift], complete: bool) -> Iterator[tuple[str, OutputDrift]]:
    """Unless the table is to be complete, the worst of the cache tensors stands for them all."""
    ranked = sorted(outputs, key=_severity, reverse=True)
    caches = [each for each in ranked if is_cache(each.name)]
    yield from ((each.name, each) for each in ranked if not is_cache(each.name))
    if len(caches) > 1 and not complete:
        yield f"worst of {len(caches)} cache tensors", caches[0]
    else:
        yield from ((each.name, each) for each in caches)


def _severity(output: OutputDrift) -> tuple[bool, float]:
    return bool(output.mismatch or output.new_nonfinite or output.lost_nonfinite), output.rel_l2 or 0


def _figures(output: OutputDrift, samples: int) -> list[str]:
    cells = [
        *map(number, (output.max_abs, output.mean_abs, output.rel_l2)),
        cosine(output.cosine),
        percent(output.top1),
    ]
    if samples > 1:
        worst = output.worst.get("rel_l2")
        cells.append(
            f"{worst.name or worst.sample}: rel L2 {number(worst.value)}" if worst and worst.value else "-"
        )
    return cells


def _notes(drift: Drift, complete: bool) -> Iterator[str]:
    for output in [each for each in drift.outputs if each.size_change is not None][: None if complete else 2]:
        yield f"{shortened(output.name)} {output.mismatch}; its figures are of the part that both have"
    if any(each.padded and not each.unpadded for each in drift.outputs):
        yield "padded positions are left out"
    if masked := sum(each.masked for each in drift.outputs):
        yield f"{counted(masked, 'mask value')} left out of the norms"
