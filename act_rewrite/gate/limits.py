"""The limits that the user set. They bind as they are, however sensitive the model."""

from collections.abc import Iterator, Sequence

from act_rewrite.gate.wording import Figure, rounded_up
from act_rewrite.names import key_for, matches, setting_for
from act_rewrite.options import Limits
from act_rewrite.result import Check, Latency, Notice, OutputDrift

_FIGURES = {
    "max-abs": Figure("max_abs", "max abs", is_ceiling=True),
    "max-rel-l2": Figure("rel_l2", "relative L2", is_ceiling=True),
    "min-cosine": Figure("cosine", "cosine", is_ceiling=False),
    "min-top1": Figure("top1", "top-1 agreement", is_ceiling=False),
}


def limits_for(output: OutputDrift, limits: Limits) -> dict[str, float]:
    """The limits that apply to an output, by option. One on a figure that the output lacks does not."""
    given = limits.drift_limits()
    found = {option: setting_for(output.name, given[option]) for option in _FIGURES if option in given}
    return {
        option: limit
        for option, limit in found.items()
        if limit is not None and getattr(output, _FIGURES[option].field) is not None
    }


def check_limits(outputs: Sequence[OutputDrift], limits: Limits) -> Iterator[Check | Notice]:
    for output in outputs:
        for option, limit in limits_for(output, limits).items():
            yield from _check_limit(output, option, limit, limits)
    if any(output.max_abs is not None for output in outputs):
        for option, figure in _FIGURES.items():
            measured = [each for each in outputs if getattr(each, figure.field) is not None]
            yield from (figure.unmeasured(option, key) for key in binding_none_of(measured, option, limits))


def binding_none_of(outputs: Sequence[OutputDrift], option: str, limits: Limits) -> list[str | None]:
    """The names and globs under which an option was given, and which cover none of these outputs."""
    keys = limits.drift_limits().get(option, ())
    return [key for key in keys if not any(key is None or matches(each.name, key) for each in outputs)]


def check_latency(latency: Latency, limit: float) -> Check:
    """Noise must not fail a build, so the whole interval has to be beyond the limit."""
    figures = f"Latency is {latency.ratio:.3f} times the original ({latency.low:.3f} to {latency.high:.3f})"
    if latency.low <= limit:
        return Check("max-slowdown", "latency", "pass", f"{figures}, with a limit of {limit:g}.")
    advice = f"--max-slowdown {rounded_up(latency.ratio, digits=3)} would pass."
    return Check("max-slowdown", "latency", "fail", f"{figures}, over {limit:g}. {advice}")


def _check_limit(output: OutputDrift, option: str, limit: float, limits: Limits) -> Iterator[Check | Notice]:
    figure = _FIGURES[option]
    value, where = getattr(output, figure.field), ""
    worst = output.worst.get(figure.field)  # the largest error is already that of the worst sample
    if worst and limits.per_sample:
        value, where = worst.value, f" on {worst.place}"
    name = f"{figure.label} of {output.name}"
    stated = f"Output '{output.name}' has a {figure.spell(value)}{where}"

    if not figure.allows(value, limit):
        advice = figure.advice(option, key_for(output.name, limits.drift_limits()[option]), value)
        yield Check(option, name, "fail", f"{stated}, {figure.against(limit)}.{advice}")
        return
    yield Check(option, name, "pass", f"{stated}, within {limit:g}.")
    if worst and not figure.allows(worst.value, limit):
        yield Notice(
            "worst-sample",
            f"Output '{output.name}' passes over all samples, but {worst.place} has a "
            f"{figure.spell(worst.value)}, {figure.against(limit)}. --per-sample would fail on that.",
        )
