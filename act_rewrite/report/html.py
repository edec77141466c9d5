"""The report as one HTML file that needs no network and runs no script."""

from collections.abc import Iterator

from jinja2 import Environment, PackageLoader, StrictUndefined

from act_rewrite.report import plots
from act_rewrite.report.summary import summarise
from act_rewrite.report.text import number
from act_rewrite.result import Result


def render(result: Result) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        summary=summarise(result, complete=True),
        figures=list(_figures(result)),
        plots=list(plots.plots(result)),
        frame=plots,
        hint=bool(result.drift and result.sites and not any(site.trace for site in result.sites)),
    )


def _figures(result: Result) -> Iterator[tuple[str, str]]:
    if result.command == "rewrite":
        yield str(sum(site.status == "rewritten" for site in result.sites)), "sites rewritten"
    if result.drift:
        for field, caption in (("rel_l2", "relative L2 drift"), ("max_abs", "max abs drift")):
            values = [value for each in result.drift.outputs if (value := getattr(each, field)) is not None]
            yield number(max(values, default=None)), caption
    if result.latency:
        yield f"{result.latency.ratio:.3f}", f"latency ratio: {result.latency.verdict}"
