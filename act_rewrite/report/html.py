"""The report as one HTML file that needs no network and runs no script."""

from collections.abc import Iterator
from dataclasses import replace

from jinja2 import Environment, PackageLoader, StrictUndefined

from act_rewrite.report import plots
from act_rewrite.report.charts import charts
from act_rewrite.report.summary import summarise
from act_rewrite.report.text import number, printable, shortened
from act_rewrite.result import Culprit, Result


def render(result: Result) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["name"] = lambda name: printable(shortened(name))
    environment.filters["printable"] = printable
    parts = [*map(_part, (result, *result.models))]
    return environment.get_template("report.html").render(parts=parts, frame=plots)


def _part(result: Result) -> dict[str, object]:
    is_rewritten = any(site.status == "rewritten" for site in result.sites)
    return {
        "summary": summarise(_without_unchanged_sites(result), complete=True),
        "figures": [] if result.models else list(_figures(result)),
        "culprits": _culprits(result),
        "charts": list(charts(result)),
        "plots": list(plots.plots(result)),
        "hint": result.drift and is_rewritten and not result.trace,
    }


def _without_unchanged_sites(result: Result) -> Result:
    if result.command == "inspect":
        return result
    return replace(result, sites=[site for site in result.sites if site.status != "unchanged"])


def _culprits(result: Result) -> list[Culprit]:
    repaired = [each.culprit for each in result.search.repairs] if result.search else []
    traced = result.trace.culprit if result.trace else None
    return [*repaired, traced] if traced and traced not in repaired else repaired


def _figures(result: Result) -> Iterator[tuple[str, str]]:
    if result.command == "rewrite":
        yield str(sum(site.status == "rewritten" for site in result.sites)), "sites rewritten"
    if result.drift:
        for field, caption in (("rel_l2", "relative L2 drift"), ("max_abs", "max abs drift")):
            values = [value for each in result.drift.outputs if (value := getattr(each, field)) is not None]
            yield number(max(values, default=None)), caption
    if result.latency:
        yield f"{result.latency.ratio:.3f}", f"latency ratio: {result.latency.verdict}"
