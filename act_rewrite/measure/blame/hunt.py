"""Bisect for the first node that is wrong, then shrink to the fewest nodes that still show it.

A value that is made an output is no longer fused, which may hide a fault. So a cut that is right only
ever moves the search downstream, and every piece that is kept has been seen to be wrong.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from act_rewrite.measure.blame.bench import Bench
from act_rewrite.model.cutting import needed_for
from act_rewrite.model.scope import Node
from act_rewrite.model.walk import subgraphs

_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 2e-3  # what one honest kernel after another may come to
_GROSS = 25  # times that
_MOST_IN_A_FUSION = 32


@dataclass(frozen=True, eq=False)
class Fault:
    bench: Bench
    nodes: Sequence[Node]
    """The fewest that show it, in order."""
    first_wrong: Node
    error: float
    is_gross: bool
    is_spread: bool = False
    """Whether no few nodes show it."""

    @property
    def results(self) -> list[str]:
        return _results(self.bench, self.nodes[-1])


def hunt(bench: Bench, *, shrink: bool = True) -> Fault | None:
    """None if the outputs are right."""
    scope = bench.scope
    outputs = [
        name
        for name in scope.outputs
        if name in scope.producers and bench.knows(name) and not scope.stored(name)
    ]
    errors = bench.errors(needed_for(scope, outputs), outputs) if outputs else {}
    is_narrow = any(bench.is_narrow(name) for node in scope.nodes for name in node.outputs)
    rounding = _ROUNDING_IN_16_BITS if is_narrow else _ROUNDING
    if max(errors.values(), default=0) <= rounding:
        return None

    worst = max(errors, key=errors.__getitem__)
    bar = max(rounding, min(errors[worst] / 3, _GROSS * rounding))
    last, error = _first_wrong(bench, scope.producers[worst], errors[worst], bar)
    nodes, is_spread = (
        sorted(needed_for(scope, _results(bench, last), _shared_before(bench, last)), key=_turn),
        False,
    )
    if shrink:
        fewest = _fewest(bench, last, bar)
        nodes, error = fewest or ([last], error)
        is_spread = not fewest
    if nodes == [last] and any(subgraphs(last.proto)):
        for inner in bench.inside(last):
            if fault := hunt(inner, shrink=shrink):
                return fault
    first = _first_wrong_among(bench, nodes, bar) if shrink else last
    if first is not last:
        nodes, error = _fewest(bench, first, bar) or (nodes, error)
    return Fault(bench, nodes, first, error, error > _GROSS * _ROUNDING_IN_16_BITS, is_spread)


def _first_wrong(bench: Bench, wrong: Node, error: float, bar: float) -> tuple[Node, float]:
    """As `git bisect` does it: try the node that has half of the suspects among its ancestors."""
    scope, ancestry = bench.scope, _ancestry(bench)
    suspects, untried = ancestry[wrong], {node for node in ancestry if _results(bench, node)}
    while candidates := [node for node in untried if suspects >> node.turn & 1 and node is not wrong]:
        half = suspects.bit_count() / 2
        untried.remove(
            node := min(
                candidates, key=lambda each: (abs((ancestry[each] & suspects).bit_count() - half), each.turn)
            )
        )
        found = bench.error(needed_for(scope, results := _results(bench, node)), results)
        if found is not None and found > bar:
            wrong, error, suspects = node, found, suspects & ancestry[node]
        elif found is not None:
            suspects &= ~ancestry[node]
    return wrong, error


def _fewest(bench: Bench, last: Node, bar: float) -> tuple[list[Node], float] | None:
    """The nodes, each fed the true values, and their error."""
    results, data = _results(bench, last), bench.suspect.data
    before = sorted(
        (node for node in needed_for(bench.scope, results) if node is last or data & set(node.outputs)),
        key=_turn,
    )

    def feeding(nodes: Sequence[Node]) -> list[Node]:
        made = {name for node in nodes for name in node.outputs}
        return sorted(needed_for(bench.scope, results, bench.scope.defined - made), key=_turn)

    for count in (2**power for power in range(int(math.log2(_MOST_IN_A_FUSION)) + 1)):
        nodes = feeding(_nearest(bench, before, count))
        if (error := bench.error(nodes, results) or 0) > bar:
            break
        if count >= len(before):
            return None
    else:
        return None
    bar = min(max(bar, error / 2), 1)
    for node in nodes[:-1]:
        made = {name for each in nodes for name in each.outputs}
        if node in nodes and made.isdisjoint(node.reads):
            fewer = feeding([each for each in nodes if each is not node])
            if (found := bench.error(fewer, results) or 0) > bar:
                nodes, error = fewer, found
    return nodes, error


def _first_wrong_among(bench: Bench, nodes: Sequence[Node], bar: float) -> Node:
    """A fault may need the nodes after it too, so each result is looked at with those in place."""
    ends = _results(bench, nodes[-1])
    for node in (node for node in nodes[:-1] if bench.suspect.data.intersection(node.outputs)):
        errors = bench.errors(nodes, [*ends, *(own := _results(bench, node))])
        if any(errors.get(name, 0) > bar for name in own):
            return node
    return nodes[-1]


def _nearest(bench: Bench, before: Sequence[Node], count: int) -> list[Node]:
    """The last node, and those nearest before it. None is taken before all of its readers are."""
    taken, among = [before[-1]], set(before)
    for node in taken:
        for name in node.reads:
            source = bench.scope.producers.get(name)
            readers = (
                (each for result in source.outputs for each in bench.scope.consumers.get(result, ()))
                if source
                else ()
            )
            if (
                source in among
                and source not in taken
                and len(taken) < count
                and all(each in taken for each in readers if each in among)
            ):
                assert source
                taken.append(source)
    return taken


def _ancestry(bench: Bench) -> dict[Node, int]:
    """For each node that computes, a bit for itself and for each such node before it, by their turns."""
    scope, found = bench.scope, dict[Node, int]()
    for node in scope.order:
        if not scope.stored(node.outputs[0]):
            found[node] = 1 << node.turn
            for source in (scope.producers.get(name) for name in node.reads):
                found[node] |= found.get(source, 0) if source else 0
    return found


def _results(bench: Bench, node: Node) -> list[str]:
    return [name for name in node.outputs if name and bench.scope.uses[name] and bench.knows(name)]


def _shared_before(bench: Bench, last: Node) -> set[str]:
    return set(filter(bench.knows, bench.scope.defined)) - set(last.outputs)


def _turn(node: Node) -> int:
    return node.turn
