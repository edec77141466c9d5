"""What a person needs to know of a result, as sections that the terminal, Markdown and HTML lay out."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from act_rewrite.report.text import cosine, counted, number, percent, printable, shortened
from act_rewrite.result import DeviceReport, InputReport, OutputDrift, Result, Search, SiteReport

_MOST_ROWS = 6


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Summary:
    """All of its text is printable."""

    verdict: str
    headline: str
    failures: Sequence[str]
    sections: Sequence[Section]
    warnings: Sequence[str]


def summarise(result: Result, *, complete: bool = False) -> Summary:
    """With `complete`, every site and output has a row. Without, the summary fits one screen."""
    failures = [each.message for each in result.failures]
    if len(failures) > _MOST_ROWS and not complete:
        failures = [*failures[:_MOST_ROWS], f"And {len(failures) - _MOST_ROWS} more, which --verbose lists."]
    return Summary(
        verdict="" if result.command == "inspect" else result.verdict.upper(),
        headline=printable(_headline(result)),
        failures=[*map(printable, failures)],
        sections=[_tidy(each, complete) for each in _sections(result, complete) if each.lines or each.rows],
        warnings=[printable(each.message) for each in result.warnings],
    )


def _tidy(section: Section, complete: bool) -> Section:
    rows, lines = section.rows, list(section.lines)
    most = len(rows) if complete else 2 * _MOST_ROWS if section.title != "Drift" else _MOST_ROWS
    if len(rows) > most:
        lines.insert(0, f"and {len(rows) - most} more, which --verbose lists")
    tidy_rows = [[printable(shortened(cell)) for cell in row] for row in rows[:most]]
    return Section(section.title, [*map(printable, lines)], section.header, tidy_rows)


def _headline(result: Result) -> str:
    if result.command == "inspect":
        found = sum(site.status != "skipped" for site in result.sites)
        return f"{result.model}: opset {result.opset}, {counted(found, 'activation site')}"
    if result.command == "compare":
        return f"{result.other} against {result.model}"
    rewritten = sum(site.status == "rewritten" for site in result.sites)
    saved = "nothing saved" if result.output is None else f"saved to {result.output}"
    return f"{result.model}: {counted(rewritten, 'site')} rewritten, {saved}"


def _sections(result: Result, complete: bool) -> Iterator[Section]:
    if result.search:
        yield _search(result.search)
    yield _sites(result, complete)
    if result.drift:
        yield _drift(result.drift.outputs, result.drift.unoptimised or ())
    yield _trace(result, complete)
    if latency := result.latency:
        verdict = "no measurable difference" if latency.verdict == "same" else latency.verdict
        times = f"{number(latency.original_ms)} ms -> {number(latency.rewritten_ms)} ms"
        interval = (
            f"99% interval {latency.low:.3f} to {latency.high:.3f}, {len(latency.original_times_ms)} pairs"
        )
        yield Section("Latency", [f"{verdict}: {times}, ratio {latency.ratio:.3f} ({interval})"])
    if result.inputs:
        yield Section("Inputs", [_inputs(result.inputs, complete)])
    if result.device:
        yield Section("Device", list(_device(result.device, complete)))
    if result.remaining or result.command != "compare":
        yield Section("Non-standard", [_tally(result.remaining, complete) or "none"])
    if result.seen:
        yield Section("Seen", [f"not rewritten: {_tally(result.seen, complete)}"])


def _sites(result: Result, complete: bool) -> Section:
    def found(site: SiteReport) -> str:
        settings = [site.function or "", *(f"{name}={value:.4g}" for name, value in site.parameters.items())]
        details = ", ".join(each for each in settings if each and not each.endswith("=inf"))
        return f"{site.found} ({details})" if details else site.found

    def outcome(site: SiteReport) -> str:
        if site.status != "rewritten":
            return site.status if result.command == "rewrite" or site.reason else site.dtype or ""
        change = "same function" if site.same_function else f"differs by up to {number(site.formula_error)}"
        return f"{site.form}: {change}"

    rows = [(site.activation, found(site), outcome(site)) for site in result.sites]
    last = "type" if result.command == "inspect" else "becomes"
    notes = [f"{counted(result.folded_scales, 'scale')} folded into BatchNormalization"] * bool(
        result.folded_scales
    )
    reasons: dict[str, list[str]] = {}
    for site in result.sites:
        if site.reason:
            reasons.setdefault(site.reason, []).append(site.name)
    for reason, (first, *others) in list(reasons.items())[: None if complete else _MOST_ROWS]:
        notes.append(f"skipped '{shortened(first)}'{f' and {len(others)} more' * bool(others)}: {reason}")

    if complete or (result.command == "inspect" and len(rows) <= 2 * _MOST_ROWS):
        named = [(site.name, *row) for site, row in zip(result.sites, rows, strict=True)]
        return Section("Sites", notes, ("name", "activation", "found as", last), named)
    if result.command == "inspect":
        notes.append("--verbose names each site")
    grouped = [(f"{count:,}", *row) for row, count in Counter(rows).items()]
    return Section(
        "Sites",
        notes,
        ("count", "activation", "found as", last),
        sorted(grouped, key=lambda row: row[3] == "unchanged"),
    )


def _drift(outputs: Sequence[OutputDrift], unoptimised: Sequence[OutputDrift]) -> Section:
    plain = {each.name: each for each in unoptimised}
    rows = []
    for output in sorted(
        outputs, key=lambda each: (not (each.mismatch or each.new_nonfinite), -(each.rel_l2 or 0))
    ):
        for name, each in ((output.name, output), ("(optimisation off)", plain.get(output.name))):
            if each:
                figures = map(number, (each.max_abs, each.mean_abs, each.rel_l2))
                rows.append((name, *figures, cosine(each.cosine), percent(each.top1)))
    return Section("Drift", (), ("output", "max abs", "mean abs", "rel L2", "cosine", "top-1"), rows)


def _trace(result: Result, complete: bool) -> Section:
    traced = [(site.name, site.trace) for site in result.sites if site.trace]
    rows = [
        (name, f"{number(each.low)} to {number(each.high)}", number(each.local_error), number(each.rel_l2))
        for name, each in traced
    ]
    lines = []
    if len(rows) > 2 * _MOST_ROWS and not complete:
        after = [each.rel_l2 or 0 for _, each in traced]
        growth = [now - before for before, now in zip([0, *after], after, strict=False)]
        worst = sorted(sorted(range(len(rows)), key=lambda index: -growth[index])[: 2 * _MOST_ROWS])
        lines.append(f"the {len(worst)} of {len(rows)} sites at which drift grows most; --verbose lists all")
        rows = [rows[index] for index in worst]
    if result.trace and (hidden := sum(site.scope != "graph" for site in result.sites)):
        lines.append(f"{counted(hidden, 'site')} inside branches, loops or functions cannot be observed")
    if result.trace and result.trace.activation_share is not None:
        share, low, high = map(percent, (result.trace.activation_share, result.trace.low, result.trace.high))
        lines.append(
            f"these sites take {share} of run time ({low} to {high}), the most that a rewrite could save"
        )
    return Section("Trace", lines, ("site", "input range", "local error", "rel L2 after"), rows)


def _search(search: Search) -> Section:
    shown = sorted(
        search.candidates, key=lambda each: (not each.chosen, each.label != "original", each.ratio or 1e9)
    )
    rows = [
        (
            each.label,
            number(each.rel_l2),
            "-" if each.ratio is None else f"{each.ratio:.3f}",
            "chosen" if each.chosen else each.outcome,
        )
        for each in shown
    ]
    lines = [search.conclusion, f"To repeat it without a search: {shlex.join(search.reproduce)}"]
    return Section("Search", lines, ("candidate", "rel L2", "time", "outcome"), rows)


def _inputs(inputs: InputReport, complete: bool) -> str:
    origin = f"generated from seed {inputs.seed}" if inputs.generated else f"from {inputs.source}"
    by_shape: dict[str, list[str]] = {}
    for name, shape in inputs.shapes.items():
        by_shape.setdefault("x".join(map(str, shape)) or "scalar", []).append(shortened(name))
    shapes = [f"{_listed(names, complete, 3)} {shape}" for shape, names in by_shape.items()]
    return f"{counted(inputs.samples, 'sample')} {origin}: {'; '.join(shapes) or 'the model takes none'}"


def _device(device: DeviceReport, complete: bool) -> Iterator[str]:
    facts = [
        f"{device.provider} ({device.name})" if device.name else device.provider,
        f"onnxruntime {device.onnxruntime}",
        f"optimisation {device.opt_level}",
        *([counted(device.threads, "thread")] if device.threads else []),
        *(f"{name}={value}" for name, value in device.options.items()),
    ]
    yield ", ".join(facts)
    if set(device.nodes) != {"CPUExecutionProvider"} and device.nodes:
        yield "nodes: " + ", ".join(f"{count} on {provider}" for provider, count in device.nodes.items())
    if complete:
        yield from (
            f"kernels, {side}: {_tally(kernels, complete)}" for side, kernels in device.kernels.items()
        )


def _tally(counts: Mapping[str, int], complete: bool) -> str:
    return _listed([f"{count} {shortened(name)}" for name, count in counts.items()], complete, 2 * _MOST_ROWS)


def _listed(items: Sequence[str], complete: bool, most: int) -> str:
    hidden = 0 if complete else max(0, len(items) - most)
    return ", ".join(items[: len(items) - hidden]) + f" and {hidden} more" * bool(hidden)
