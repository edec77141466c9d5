"""The limits that the user set. They bind as they are, however sensitive the model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from act_rewrite.gate.wording import rounded_down, rounded_up
from act_rewrite.options import Limits
from act_rewrite.result import Check, Latency, Notice, OutputDrift


@dataclass(frozen=True)
class _Figure:
    field: str
    label: str
    is_ceiling: bool

    def allows(self, value: float, limit: float) -> bool:
        return value <= limit if self.is_ceiling else value >= limit

    def spell(self, value: float) -> str:
        return f"{self.label} of {value:.{3 if self.is_ceiling else 7}g}"

    def against(self, limit: float) -> str:
        return f"{'over' if self.is_ceiling else 'under'} the limit of {limit:.10g}"

    def passing(self, value: float) -> str:
        if self.is_ceiling:
            return rounded_up(value)
        return rounded_down(value, 2 + int(-math.log10(1 - value)))  # a digit for each leading 9


_FIGURES = {
    "max-abs": _Figure("max_abs", "max abs", is_ceiling=True),
    "max-rel-l2": _Figure("rel_l2", "relative L2", is_ceiling=True),
    "min-cosine": _Figure("cosine", "cosine", is_ceiling=False),
    "min-top1": _Figure("top1", "top-1 agreement", is_ceiling=False),
}


def limits_for(output: OutputDrift, limits: Limits) -> dict[str, float]:
    """The limits that apply to an output, by option. One on a figure that the output lacks does not."""
    found = {option: each.get(output.name, each.get(None)) for option, each in limits.drift_limits().items()}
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
        yield from _limits_that_bind_nothing(outputs, limits)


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
        value, where = worst.value, f" on sample {worst.sample}"
    name = f"{figure.label} of {output.name}"
    stated = f"Output '{output.name}' has a {figure.spell(value)}{where}"

    if not figure.allows(value, limit):
        message = f"{stated}, {figure.against(limit)}."
        if math.isfinite(value):
            prefix = f"{output.name}=" if output.name in limits.drift_limits()[option] else ""
            message += f" --{option} {prefix}{figure.passing(value)} would pass."
        yield Check(option, name, "fail", message)
        return
    yield Check(option, name, "pass", f"{stated}, within {limit:g}.")
    if worst and not figure.allows(worst.value, limit):
        yield Notice(
            "worst-sample",
            f"Output '{output.name}' passes over all samples, but sample {worst.sample} has a "
            f"{figure.spell(worst.value)}, {figure.against(limit)}. --per-sample would fail on that.",
        )


def _limits_that_bind_nothing(outputs: Sequence[OutputDrift], limits: Limits) -> Iterator[Check]:
    for option, by_output in limits.drift_limits().items():
        figure = _FIGURES[option]
        for name in by_output:
            if all(
                getattr(output, figure.field) is None for output in outputs if name in (None, output.name)
            ):
                lacks = f"'{name}' has no" if name else "no output has a"
                message = f"--{option} cannot be checked: {lacks} {figure.label}."
                yield Check(option, f"{figure.label} of {name or 'any output'}", "inconclusive", message)
