"""Find the faults of a model: a gross one by bisection, and slight ones by their weight in the outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from act_rewrite.measure.blame.bench import Bench
from act_rewrite.measure.blame.bisecting import fewest, first_wrong, first_wrong_among
from act_rewrite.measure.blame.weighing import weigh
from act_rewrite.model.cutting import needed_for
from act_rewrite.model.scope import Node
from act_rewrite.model.walk import subgraphs

_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 2e-3  # what one honest kernel after another may come to
_GROSS = 25  # times that
_A_FAIR_SHARE = 1 / 3  # of the outputs' drift


@dataclass(frozen=True, eq=False)
class Fault:
    bench: Bench
    nodes: Sequence[Node]
    """The fewest that show it, in order."""
    first_wrong: Node
    error: float
    is_spread: bool = False
    """Whether no few nodes show it."""
    like_it: int = 0
    """If `error` is what a kind of kernel does to the outputs, how many there are of that kind."""

    @property
    def results(self) -> list[str]:
        return self.bench.results(self.nodes[-1])

    @property
    def is_gross(self) -> bool:
        return not self.like_it and self.error > _GROSS * _ROUNDING_IN_16_BITS


def hunt(
    bench: Bench, units: Sequence[Sequence[Node]] = (), errors: Mapping[str, float] | None = None
) -> list[Fault]:
    """The worst first, and none if the outputs are right.

    `units` are nodes that a runtime may fuse. The `errors` of the outputs save a run, if they are known.
    """
    rounding = _rounding(bench)
    if not (worst := _worst_output(bench, rounding, errors)):
        return []
    node, error = worst

    def heavy() -> list[Fault]:
        weights = (each for each in weigh(bench, units) if each.effect > _A_FAIR_SHARE * error)
        return [Fault(bench, each.nodes, each.result, each.effect, like_it=each.alike) for each in weights]

    is_slight = bench.has_narrow_values and error <= _GROSS * rounding
    if is_slight and (faults := heavy()):
        return faults
    fault = _bisect(bench, node, error, _bar(error, rounding))
    if list(fault.nodes) == [fault.first_wrong] and any(subgraphs(fault.first_wrong.proto)):
        return next(filter(None, map(hunt, bench.inside(fault.first_wrong))), [fault])
    return (heavy() if fault.is_spread and not is_slight else []) or [fault]


def first_difference(bench: Bench) -> Fault | None:
    """For a truth that is another model. Its nodes are all that lie between values which the two share."""
    if not (worst := _worst_output(bench, rounding := _rounding(bench))):
        return None
    node, error = first_wrong(bench, *worst, _bar(worst[1], rounding))
    shared = set(filter(bench.knows, bench.scope.defined)) - set(node.outputs)
    return Fault(
        bench, sorted(needed_for(bench.scope, node.outputs, shared), key=lambda each: each.turn), node, error
    )


def _worst_output(
    bench: Bench, rounding: float, known: Mapping[str, float] | None = None
) -> tuple[Node, float] | None:
    if not bench.outputs:
        return None
    errors = known or bench.errors(needed_for(bench.scope, bench.outputs), bench.outputs)
    name = max(bench.outputs, key=lambda each: errors.get(each, 0))
    return (bench.scope.producers[name], errors[name]) if errors.get(name, 0) > rounding else None


def _rounding(bench: Bench) -> float:
    return _ROUNDING_IN_16_BITS if bench.has_narrow_values else _ROUNDING


def _bar(error: float, rounding: float) -> float:
    """From where a value counts as wrong."""
    return max(rounding, min(_A_FAIR_SHARE * error, _GROSS * rounding))


def _bisect(bench: Bench, wrong: Node, error: float, bar: float) -> Fault:
    last, error = first_wrong(bench, wrong, error, bar)
    if not (few := fewest(bench, last, bar)):
        return Fault(bench, [last], last, error, is_spread=True)
    if (first := first_wrong_among(bench, few[0], bar)) is not last:
        few = fewest(bench, first, bar) or few
    return Fault(bench, few[0], first, few[1])
