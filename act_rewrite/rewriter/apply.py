"""Apply patches to a copy of a model, and remove what they orphan."""

from collections import defaultdict
from collections.abc import Iterator, MutableSequence, Sequence
from typing import Any

from onnx import GraphProto

from act_rewrite.model.model import Model
from act_rewrite.model.opsets import domains_in_use, update_imports
from act_rewrite.model.scope import Node, Scope
from act_rewrite.model.walk import Body, bodies, training_bodies
from act_rewrite.rewriter.emit import Emitter, Names, Patch
from act_rewrite.rewriter.find import Survey


def apply(survey: Survey, patches: Sequence[Patch]) -> Model:
    if not patches:
        return survey.model
    by_root = {patch.root: patch for patch in patches}
    dead_nodes, dead_values = _orphans(survey.scopes, by_root)
    names = Names(_names_in_use(survey))
    edited = survey.model.copy()

    # Refilling a body copies the graphs nested in it, so those are finished first.
    for scope, body in reversed(list(zip(survey.scopes, bodies(edited.proto), strict=True))):
        if any(node in by_root or node in dead_nodes for node in scope.nodes):
            emitter = Emitter(scope.opset, names)
            nodes = []
            for node, proto in zip(scope.nodes, body.node, strict=True):
                if node not in dead_nodes:
                    nodes += emitter.emit(by_root[node]) if node in by_root else [proto]
            del body.node[:]
            body.node.extend(nodes)
        _forget(body, dead_values[scope])
    update_imports(edited.proto, domains_in_use(survey.model.proto))
    return edited


def _orphans(scopes: list[Scope], patches: dict[Node, Patch]) -> tuple[set[Node], dict[Scope, set[str]]]:
    """The nodes and values that lose their last use. What was unused before is none of our business."""
    uses = {scope: scope.uses.copy() for scope in scopes}
    released: list[tuple[Scope, str]] = []
    for root, patch in patches.items():
        uses[patch.scope].update(patch.reads)
        released += [(patch.scope, name) for name in root.reads]

    nodes: set[Node] = set()
    values: dict[Scope, set[str]] = defaultdict(set)
    while released:
        scope, name = released.pop()
        uses[scope][name] -= 1
        if uses[scope][name]:
            continue
        if name not in scope.defined:
            released += [(scope.parent, name)] if scope.parent else []
        elif node := scope.producers.get(name):
            if not any(uses[scope][each] for each in node.outputs):
                nodes.add(node)
                values[scope].update(node.outputs)
                released += [(scope, each) for each in (patches.get(node) or node).reads]
        elif (stored := scope.stored(name)) and not stored.overridable:
            values[scope].add(name)
    return nodes, values


def _forget(body: Body, names: set[str]) -> None:
    """Before IR version 4 an initializer is listed among the inputs as well, and goes from both."""
    lists: list[MutableSequence[Any]] = [body.value_info]
    if isinstance(body, GraphProto):
        lists += [body.initializer, body.input]
    for entries in lists if names else ():
        for index in reversed([index for index, entry in enumerate(entries) if entry.name in names]):
            del entries[index]


def _names_in_use(survey: Survey) -> Iterator[str]:
    for scope in survey.scopes:
        yield from (*scope.defined, *scope.uses)
        yield from (node.proto.name for node in scope.nodes)
        yield from (each.name for each in scope.body.value_info)
    for body in training_bodies(survey.model.proto):
        yield from (name for node in body.node for name in (node.name, *node.output))
