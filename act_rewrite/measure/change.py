"""Where a rewrite changed a model, as far as measuring needs to know."""

from dataclasses import dataclass

from act_rewrite.model.scope import Node, Scope


@dataclass(frozen=True)
class Change:
    """Both models compute `result` from `inputs`, in the scope of that number."""

    name: str
    scope: int
    inputs: frozenset[str]
    result: str
    types: frozenset[int]

    def nodes_in(self, scope: Scope) -> list[Node]:
        found: set[Node] = set()
        wanted = [self.result]
        while wanted:
            node = scope.producers.get(name := wanted.pop())
            if node and node not in found and name not in self.inputs:
                found.add(node)
                wanted += node.reads
        return sorted(found, key=lambda node: node.turn)
