"""Changes that are no computation, for a runtime that trips over how a model is written down."""

from collections.abc import Callable
from typing import NamedTuple

from onnx import GraphProto

from act_rewrite.model.cutting import needed_for
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import canonical, domains_in_use
from act_rewrite.model.scope import index_scopes
from act_rewrite.model.sorting import sort_nodes
from act_rewrite.model.walk import bodies


class Chore(NamedTuple):
    do: Callable[[Model], None]
    """Edits a copy."""
    done: str


def _drop_value_info(model: Model) -> None:
    for body in bodies(model.proto):
        del body.value_info[:]


def _unname_output_sizes(model: Model) -> None:
    for body in bodies(model.proto):
        for each in body.output if isinstance(body, GraphProto) else ():
            for dim in each.type.tensor_type.shape.dim:
                if dim.dim_param or dim.dim_value < 0:
                    dim.Clear()


def _drop_what_is_unused(model: Model) -> None:
    main, graph = index_scopes(model)[0], model.proto.graph
    live = needed_for(main, main.outputs)
    read = {*main.outputs, *main.inputs, *(name for node in live for name in node.reads)}
    for node in reversed(main.nodes):
        if read.isdisjoint(node.outputs):
            del graph.node[node.position]
    for index in reversed([index for index, each in enumerate(graph.initializer) if each.name not in read]):
        del graph.initializer[index]
    imports, domains = model.proto.opset_import, {"", *domains_in_use(model.proto)[0]}
    for index in reversed(
        [index for index, each in enumerate(imports) if canonical(each.domain) not in domains]
    ):
        del imports[index]


def _inline_functions(model: Model) -> None:
    from onnx import inliner

    if model.proto.functions:
        model.proto.CopyFrom(inliner.inline_local_functions(model.proto))


INLINING = Chore(_inline_functions, "the model's functions were written out where they are called")
CHORES = (
    INLINING,
    Chore(_drop_value_info, "the declarations of inner values (value_info) were dropped"),
    Chore(_unname_output_sizes, "the outputs' free sizes lost their names"),
    Chore(sort_nodes, "the nodes were put in order"),
    Chore(_drop_what_is_unused, "unused nodes, weights and imports were dropped"),
)
