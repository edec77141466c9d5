"""Where no one place is wrong: which kind of kernel adds most to the drift of the outputs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from act_rewrite.measure.blame.bench import Bench
from act_rewrite.model.opsets import MOVE_VALUES
from act_rewrite.model.scope import Node
from act_rewrite.model.walk import subgraphs

_TRIED_OF_EACH_KIND = 2
_NEIGHBOURS = 2  # on each side: a layer and its bias


class Weight(NamedTuple):
    nodes: Sequence[Node]
    """The heaviest of its kind that was tried, with the neighbours that it ran between."""
    result: Node
    alike: int
    effect: float
    """Of all of the kind together, whose errors are taken to be independent."""


def weigh(bench: Bench, units: Sequence[Sequence[Node]]) -> list[Weight]:
    """The heaviest first. `units` are nodes that a runtime may fuse, and any other is taken alone."""
    weights = []
    for alike in _kinds(bench, units):
        tried = [
            _weigh_one(bench, nodes, nodes in units)
            for nodes in alike[:: math.ceil(len(alike) / _TRIED_OF_EACH_KIND)]
        ]
        total = math.hypot(*(each.effect for each in tried)) * math.sqrt(len(alike) / len(tried))
        weights.append(max(tried, key=lambda each: each.effect)._replace(alike=len(alike), effect=total))
    return sorted(weights, key=lambda each: -each.effect)


def _weigh_one(bench: Bench, nodes: Sequence[Node], is_unit: bool) -> Weight:
    """Between two layers, an NPU may take a coarser kernel for an activation than it does for that alone."""
    alone = Weight(nodes, nodes[-1], 1, bench.effect(nodes))
    before, after = _chains(bench, nodes) if is_unit else ([], [])
    if not (before or after):
        return alone
    together = bench.effect(among := [*before, *nodes, *after])
    own = together - sum(bench.effect(each) for each in (before, after) if each)
    return Weight(among, nodes[-1], 1, own) if own > 2 * alone.effect else alone


def _chains(bench: Bench, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that lead only to some nodes, and those that these alone lead to."""
    scope, chain = bench.scope, list(nodes)
    for _ in range(_NEIGHBOURS):
        source = next(
            (scope.producers.get(name) for name in chain[0].reads if name in bench.suspect.data), None
        )
        if source and all(each in chain for name in source.outputs for each in scope.consumers.get(name, ())):
            chain.insert(0, source)
        if scope.uses[result := chain[-1].outputs[0]] == 1:
            chain += scope.consumers.get(result, ())
    return chain[: chain.index(nodes[0])], chain[chain.index(nodes[-1]) + 1 :]


def _kinds(bench: Bench, units: Sequence[Sequence[Node]]) -> Iterator[list[Sequence[Node]]]:
    in_a_unit = {node for nodes in units for node in nodes}
    singles = (
        [node] for node in bench.scope.order if node not in in_a_unit and not any(subgraphs(node.proto))
    )
    kinds: dict[tuple[str, ...], list[Sequence[Node]]] = {}
    for nodes in (*units, *singles):
        if nodes[-1].op not in MOVE_VALUES and bench.suspect.data.intersection(bench.results(nodes[-1])):
            kinds.setdefault(tuple(node.op for node in nodes), []).append(nodes)
    return iter(kinds.values())
