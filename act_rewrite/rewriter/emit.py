"""Turn the values of patches into nodes and initializers."""

from collections.abc import Iterable, Sequence

from onnx import GraphProto, NodeProto, TensorProto

from act_rewrite.builder import Value
from act_rewrite.builder.values import Literal, Named, Result, Step, Weight
from act_rewrite.expr.tree import bare
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import INITIALIZERS_NEED_NO_INPUT_FROM
from act_rewrite.model.weights import Deferred, declared_size
from act_rewrite.rewriter.patch import Patch

_CONSTANT = "act_rewrite/Constant"


class Names:
    """Hands out names that nothing in the model has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._next = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._next:
            name = f"{wanted}_{self._next[wanted]}"
            self._next[wanted] += 1
        self._next[name] = 1
        return name


class Emitter:
    """Writes the patches of one scope, in file order. What several of them need comes with the first.

    Small constants are Constant nodes, which are legal everywhere. A repacked weight is an initializer
    of the graph that reads it, because onnxruntime does not load a branch whose int4 weights lie outside.
    """

    def __init__(self, model: Model, patches: Sequence[Patch], names: Names) -> None:
        self._model, self._names = model, names
        self.initializers: list[TensorProto] = []
        self._written: dict[object, str] = {}
        self._nodes: list[NodeProto] = []
        self._result_names: dict[tuple[Step, int], str] = {}
        self._heirs: dict[Step, NodeProto] = {}
        for patch in patches:
            for position, (name, value) in enumerate(patch.by_name.items()):
                if isinstance(value, Result):
                    self._result_names.setdefault((value.step, value.index), name)
                    if position == 0:
                        self._heirs.setdefault(value.step, patch.root.proto)

    def emit(self, patch: Patch) -> list[NodeProto]:
        self._nodes = []
        if len(patch.values) == 1 and isinstance(constant := patch.values[0], Literal):
            nodes = [
                Step("Constant", (), {"value": constant.tensor}, 1).node([], [name]) for name in patch.by_name
            ]
            _take_over(nodes[0], patch.root.proto)
            return nodes
        for value in patch.values:
            if _key(value) not in self._written:
                self._write(value, patch.root.name)
        for name, value in patch.by_name.items():
            if (written := self._written[_key(value)]) != name:
                copy = self._names.fresh(f"{patch.root.name}/Identity")
                self._nodes.append(NodeProto(op_type="Identity", input=[written], output=[name], name=copy))
        return self._nodes

    def _write(self, value: Value, prefix: str) -> None:
        match value:
            case Result():
                self._write_step(value.step, prefix)
            case Named():
                self._written[value] = value.name
            case Literal():
                self._written[value.contents] = self._constant(value.tensor)
            case Weight():
                self._written[value] = self._weight(value)

    def _write_step(self, step: Step, prefix: str) -> None:
        name = self._names.fresh(f"{prefix}/{bare(step.op)}")
        outputs = [
            self._result_names.get((step, index)) or self._names.fresh(f"{name}_output_{index}")
            for index in range(step.count)
        ]
        node = step.node([self._written[_key(each)] if each else "" for each in step.inputs], outputs)
        if old := self._heirs.get(step):
            _take_over(node, old)
        else:
            node.name = name
        self._nodes.append(node)
        self._written |= {(step, index): each for index, each in enumerate(outputs)}

    def _weight(self, weight: Weight) -> str:
        name = self._names.fresh(f"{weight.name}/repacked")
        tensor = TensorProto(name=name, data_type=min(weight.types), dims=weight.dims)
        self._model.attach(tensor, Deferred(declared_size(tensor) or 0, weight.make))
        is_old = self._model.proto.ir_version < INITIALIZERS_NEED_NO_INPUT_FROM
        if is_old or not isinstance(weight.builder.scope.body, GraphProto):
            return self._constant(tensor)  # a function has no initializers, and those old ones are inputs too
        self.initializers.append(tensor)
        return name

    def _constant(self, tensor: TensorProto) -> str:
        name = self._names.fresh(_CONSTANT)
        result = self._names.fresh(f"{name}_output_0")
        self._nodes.append(Step("Constant", (), {"value": tensor}, 1).node([], [result]))
        self._nodes[-1].name = name
        return result


def _key(value: Value) -> object:
    if isinstance(value, Result):
        return value.step, value.index
    return value.contents if isinstance(value, Literal) else value


def _take_over(node: NodeProto, old: NodeProto) -> None:
    """The node that writes the first result has the old one's name, so that a site keeps its own."""
    for field in ("name", "doc_string"):
        if isinstance(text := getattr(old, field), str) and text:
            setattr(node, field, text)
    node.metadata_props.extend(old.metadata_props)
