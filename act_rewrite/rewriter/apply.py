"""Apply patches to a copy of a model, and remove what they orphan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from typing import Any

from onnx import GraphProto

from act_rewrite.model.model import Model
from act_rewrite.model.opsets import domains_in_use, update_imports
from act_rewrite.model.scope import Node, Scope
from act_rewrite.model.walk import Body, bodies, subgraphs, training_bodies
from act_rewrite.rewriter.emit import Emitter, Names
from act_rewrite.rewriter.patch import Patch


def apply(scopes: Sequence[Scope], patches: Sequence[Patch], earlier: Sequence[Scope] = ()) -> Model:
    """New values take no name that the model has, or had in the `earlier` scopes."""
    model = scopes[0].model
    if not patches:
        return model
    by_root = {patch.root: patch for patch in patches}
    dead_nodes, dead_values = _orphans(scopes, by_root)
    edited, names = model.copy(), Names(names_in_use(dict.fromkeys([*scopes, *earlier]), model))

    # Refilling a body copies the graphs nested in it, so those are finished first.
    for scope, body in reversed(list(zip(scopes, bodies(edited.proto), strict=True))):
        if any(node in by_root or node in dead_nodes for node in scope.nodes):
            live = [by_root[node] for node in scope.nodes if node in by_root and node not in dead_nodes]
            emitter = Emitter(edited, live, names)
            nodes = []
            for node, proto in zip(scope.nodes, body.node, strict=True):
                if node not in dead_nodes:
                    nodes += emitter.emit(by_root[node]) if node in by_root else [proto]
            del body.node[:]
            body.node.extend(nodes)
            if isinstance(body, GraphProto):
                body.initializer.extend(emitter.initializers)
        forget(body, dead_values[scope])
    update_imports(edited.proto, domains_in_use(model.proto))
    return edited


def _orphans(scopes: Sequence[Scope], patches: dict[Node, Patch]) -> tuple[set[Node], dict[Scope, set[str]]]:
    """The nodes and values that lose their last use. What was unused before is none of our business.

    A node that holds a subgraph stays, so that scopes keep their numbers.
    """
    uses = {scope: scope.uses.copy() for scope in scopes}
    values: dict[Scope, set[str]] = defaultdict(set)
    released: list[tuple[Scope, str]] = []
    for root, patch in patches.items():
        uses[patch.scope].update(patch.reads)
        released += [(patch.scope, name) for name in root.reads]
        values[patch.scope].update(set(root.outputs) - patch.by_name.keys())

    nodes: set[Node] = set()
    while released:
        scope, name = released.pop()
        uses[scope][name] -= 1
        if uses[scope][name]:
            continue
        if name not in scope.defined:
            released += [(scope.parent, name)] if scope.parent else []
        elif node := scope.producers.get(name):
            if not any(uses[scope][each] for each in node.outputs) and not any(subgraphs(node.proto)):
                nodes.add(node)
                values[scope].update(node.outputs)
                released += [(scope, each) for each in (patches.get(node) or node).reads]
        elif scope.constant(name):
            values[scope].add(name)
    return nodes, values


def forget(body: Body, names: set[str]) -> None:
    """Before IR version 4 an initializer is listed among the inputs as well, and goes from both."""
    lists: list[MutableSequence[Any]] = [body.value_info]
    if isinstance(body, GraphProto):
        lists += [body.initializer, body.input]
    for entries in lists if names else ():
        for index in reversed([index for index, entry in enumerate(entries) if entry.name in names]):
            del entries[index]


def names_in_use(scopes: Iterable[Scope], model: Model) -> Iterator[str]:
    for scope in scopes:
        yield from (*scope.defined, *scope.uses)
        yield from (node.proto.name for node in scope.nodes)
        yield from (each.name for each in scope.body.value_info)
    for body in training_bodies(model.proto):
        yield from (name for node in body.node for name in (node.name, *node.output))
