"""The copy of a model that a runtime is given."""

from pathlib import Path

from onnx import ModelProto, NodeProto, helper

from act_rewrite.errors import CannotMeasure
from act_rewrite.measure.spool import needing_room
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import RANDOM
from act_rewrite.model.walk import all_nodes, op_name
from act_rewrite.model.weights import Deferred
from act_rewrite.model.writer import write_model
from act_rewrite.runtimes.protocol import Given

_MOST_IN_MEMORY = 15 << 27  # a little under protobuf's 2 GiB


def as_a_file(model: Model, folder: Path) -> Given:
    """The model's own file if it has one, and else one that is written into `folder`."""
    path = model.path if model.is_as_read else folder / "model.onnx"
    if not model.is_as_read:
        with needing_room():
            write_model(model, path, durable=False)
    return Given(path.absolute(), b"", _outputs(model))


def in_memory(model: Model, *, exact_products: bool) -> Given:
    if sum(len(each) for each in model.attached.values() if isinstance(each, Deferred)) > _MOST_IN_MEMORY:
        message = "The repacked weights are too large to measure without a file. Drop --dry-run and --auto."
        raise CannotMeasure("memory", message)
    proto, folder = model.for_runtime()
    for attribute in (each for node in all_nodes(proto) for each in node.attribute) if exact_products else ():
        if attribute.name == "accuracy_level":
            attribute.i = 0
    _seed([node for node in all_nodes(proto) if _is_random(node)])
    _name_nodes(proto)
    return Given(folder, proto.SerializeToString(), _outputs(model))


def draws_random_numbers(model: Model) -> bool:
    return any(map(_is_random, all_nodes(model.proto)))


def _outputs(model: Model) -> list[str]:
    return [each.name for each in model.proto.graph.output]


def _is_random(node: NodeProto) -> bool:
    return op_name(node) in RANDOM and (op_name(node) != "Dropout" or any(node.input[2:]))


def _seed(nodes: list[NodeProto]) -> None:
    """Unseeded nodes draw by their index in the graph, so that any rewrite would change their noise."""
    unseeded = (node for node in nodes if all(each.name != "seed" for each in node.attribute))
    for seed, node in enumerate(unseeded, start=1):
        node.attribute.append(
            helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
        )


def _name_nodes(proto: ModelProto) -> None:
    """Give an unnamed node the name that reports use for it, which is that of its result."""
    nodes = list(all_nodes(proto))
    taken = {node.name for node in nodes}
    for node in nodes:
        if not node.name and node.output and node.output[0] not in taken:
            node.name = node.output[0]
