"""The geometry of the HTML report's plots. The template draws them as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from act_rewrite.report.text import printable, shortened
from act_rewrite.result import Curve, Latency, Result, Search

WIDTH, HEIGHT = 460, 260
LEFT, RIGHT, TOP, BOTTOM = 62, WIDTH - 16, 12, HEIGHT - 42

_BINS = 30
_ROUNDING = 1e-8  # where a drift of 0 is drawn on a logarithmic axis


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    pixels: tuple[float, float]
    logarithmic: bool = False
    whole: bool = False

    def at(self, value: float) -> float:
        value = math.log10(max(value, _ROUNDING)) if self.logarithmic else value
        start, end = self.pixels
        return round(start + (value - self.low) / (self.high - self.low) * (end - start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
        step = max(step, 1) if self.logarithmic or self.whole else step
        values = [
            index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]
        if self.logarithmic:
            return [(self.at(10**each), f"1e{each:g}" if 10**each > _ROUNDING else "0") for each in values]
        return [(self.at(each), f"{each:.5g}") for each in values]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    style: str
    tip: str
    whisker: tuple[float, float] | None = None


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[tuple[str, str]] = ()
    """A style, and the points of a polyline."""
    dots: Sequence[Dot] = ()
    legend: dict[str, str] = field(default_factory=dict)


def plots(result: Result) -> Iterator[Plot]:
    if result.search:
        yield _candidates(result.search)
    traced = any(site.trace for site in result.sites)
    yield from (_error(curve, traced) for curve in result.curves)
    if traced:
        yield _drift_by_site(result)
    if result.latency:
        yield _latency(
            result.latency, ("first", "second") if result.command == "compare" else ("original", "rewritten")
        )


def _axis(
    title: str,
    values: Sequence[float],
    *,
    upright: bool = False,
    logarithmic: bool = False,
    whole: bool = False,
) -> Axis:
    scaled = [
        math.log10(max(each, _ROUNDING)) if logarithmic else each for each in values if math.isfinite(each)
    ]
    low, high = min(scaled, default=0), max(scaled, default=0)
    margin = (high - low) * 0.06 + 0.5 * logarithmic or abs(high) * 0.05 or 1
    return Axis(
        title, low - margin, high + margin, (BOTTOM, TOP) if upright else (LEFT, RIGHT), logarithmic, whole
    )


def _points(x: Axis, y: Axis, pairs: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x.at(a)},{y.at(b)}" for a, b in pairs if math.isfinite(b))


def _error(curve: Curve, traced: bool) -> Plot:
    x, y = (
        _axis("x, over the observed inputs" if traced else "x", curve.x),
        _axis("error", [0, *curve.error], upright=True),
    )
    return Plot(
        f"Error of {curve.label}",
        x,
        y,
        [("second", _points(x, y, [*zip(curve.x, curve.error, strict=True)]))],
    )


def _drift_by_site(result: Result) -> Plot:
    traced = [(site.name, site.trace.rel_l2 or 0) for site in result.sites if site.trace]
    pairs = [(number, drift) for number, (_, drift) in enumerate(traced, start=1)]
    x = _axis("site, in the model's order", [1, len(pairs)], whole=True)
    y = _axis("relative L2", [0, *(drift for _, drift in pairs)], upright=True)
    dots = [
        Dot(x.at(number), y.at(drift), "second", f"{printable(shortened(name))}: {drift:.3g}")
        for number, (name, drift) in enumerate(traced, start=1)
        if math.isfinite(drift)
    ]
    return Plot("Drift after each site", x, y, [("second", _points(x, y, pairs))], dots)


def _latency(latency: Latency, names: tuple[str, str]) -> Plot:
    """Two histograms. The slowest 2% go into the last bin, or they would squeeze the rest into the first."""
    series = (latency.original_times_ms, latency.rewritten_times_ms)
    pooled = sorted([*series[0], *series[1]])
    low, high = pooled[0], pooled[int(0.98 * (len(pooled) - 1))]
    width = (high - low) / _BINS or low / 100
    outlines = []
    for times in series:
        counts = [0] * _BINS
        for each in times:
            counts[min(int((each - low) / width), _BINS - 1)] += 1
        steps = [
            (low + (index + edge) * width, count) for index, count in enumerate(counts) for edge in (0, 1)
        ]
        outlines.append([(low, 0), *steps, (steps[-1][0], 0)])
    x = _axis("milliseconds for one run", [low, low + _BINS * width])
    y = _axis("runs", [count for outline in outlines for _, count in outline], upright=True, whole=True)
    lines = [
        (f"{style} area", _points(x, y, each))
        for style, each in zip(("first", "second"), outlines, strict=True)
    ]
    return Plot("Latency", x, y, lines, legend={"first": names[0], "second": names[1]})


def _candidates(search: Search) -> Plot:
    timed = [
        (each, each.rel_l2, each.ratio, (each.low or each.ratio, each.high or each.ratio))
        for each in sorted(search.candidates, key=lambda each: each.chosen)
        if each.ratio is not None and each.rel_l2 is not None and math.isfinite(each.rel_l2)
    ]
    x = _axis("drift, relative L2", [drift for _, drift, _, _ in timed], logarithmic=True)
    y = _axis("time against the original", [end for *_, ends in timed for end in ends], upright=True)
    dots = [
        Dot(
            x.at(drift),
            y.at(ratio),
            "second" if each.chosen else "first" if each.label == "original" else "other",
            f"{printable(each.label)}: {ratio:.3f}, {each.outcome}",
            whisker=(y.at(low), y.at(high)),
        )
        for each, drift, ratio, (low, high) in timed
    ]
    return Plot(
        "Candidates", x, y, dots=dots, legend={"first": "original", "second": "chosen", "other": "others"}
    )
