"""Bisect for the first node that is wrong, then shrink to the fewest nodes that still show it.

A value that is made an output is no longer fused, which may hide a fault. So a cut that is right only
ever moves the search downstream, and every piece that is kept has been seen to be wrong.
"""

from collections.abc import Container, Sequence

from act_rewrite.measure.blame.bench import Bench
from act_rewrite.model.cutting import needed_for
from act_rewrite.model.opsets import READ_ONLY_THE_SHAPE
from act_rewrite.model.scope import Node

_SIZES_OF_A_FUSION = (1, 2, 4, 8, 16, 32)


def first_wrong(bench: Bench, wrong: Node, error: float, bar: float) -> tuple[Node, float]:
    """As `git bisect` does it: try the node that has half of the suspects among its ancestors."""
    # That a Shape is right says nothing of what it reads.
    ancestry, vouched_for = _ancestry(bench), _ancestry(bench, stopping_at=READ_ONLY_THE_SHAPE)
    suspects, untried = ancestry[wrong], [node for node in ancestry if bench.results(node)]

    def imbalance(node: Node) -> float:
        return abs((ancestry[node] & suspects).bit_count() - suspects.bit_count() / 2)

    while untried := [node for node in untried if suspects >> node.turn & 1 and node is not wrong]:
        untried.remove(node := min(untried, key=imbalance))
        found = bench.error(needed_for(bench.scope, results := bench.results(node)), results)
        if found is not None and found > bar:
            wrong, error, suspects = node, found, suspects & ancestry[node]
        elif found is not None:
            suspects &= ~vouched_for[node]
    return wrong, error


def fewest(bench: Bench, last: Node, bar: float) -> tuple[list[Node], float] | None:
    """The nodes that are wrong when they are fed the true values, and their error."""
    results, data = bench.results(last), bench.suspect.data
    before = {node for node in needed_for(bench.scope, results) if data.intersection(node.outputs)}
    for count in _SIZES_OF_A_FUSION:
        nodes = _nearest(bench, last, before, count)
        if (error := bench.error(nodes, results) or 0) > bar:
            break
        if len(nodes) < count or count == _SIZES_OF_A_FUSION[-1]:
            return None

    bar = min(max(bar, error / 2), 1)
    for node in nodes[:-1]:
        if all(bench.scope.producers.get(name) not in nodes for name in node.reads):
            fewer = [each for each in nodes if each is not node]
            if (found := bench.error(fewer, results) or 0) > bar:
                nodes, error = fewer, found
    return nodes, error


def first_wrong_among(bench: Bench, nodes: Sequence[Node], bar: float) -> Node:
    """A fault may need the nodes after it too, so each result is looked at with those in place."""
    ends = bench.results(nodes[-1])
    for node in nodes[:-1]:
        errors = bench.errors(nodes, [*ends, *(own := bench.results(node))])
        if any(errors.get(name, 0) > bar for name in own):
            return node
    return nodes[-1]


def _nearest(bench: Bench, last: Node, among: set[Node], count: int) -> list[Node]:
    """A node and those nearest before it, in order. None is taken before all of its readers are."""
    scope, taken = bench.scope, [last]
    for node in taken:
        for source in (scope.producers[name] for name in node.reads if name in scope.producers):
            readers = {each for name in source.outputs for each in scope.consumers.get(name, ())}
            if (
                len(taken) < count
                and source in among
                and source not in taken
                and readers & among <= set(taken)
            ):
                taken.append(source)
    return sorted(taken, key=lambda node: node.turn)


def _ancestry(bench: Bench, stopping_at: Container[str] = ()) -> dict[Node, int]:
    """For each node that computes, a bit for itself and for each such node before it, by their turns."""
    scope, found = bench.scope, dict[Node, int]()
    for node in scope.order:
        if not scope.stored(node.outputs[0]):
            found[node] = 1 << node.turn
            reads = () if node.op in stopping_at else node.reads
            for source in (scope.producers[name] for name in reads if name in scope.producers):
                found[node] |= found.get(source, 0)
    return found
