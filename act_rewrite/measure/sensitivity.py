"""Tell a wrong rewrite from a sensitive model, which end-to-end drift cannot do."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from act_rewrite.measure.change import Change
from act_rewrite.measure.drift.tally import Tally
from act_rewrite.measure.reference import Reference, run_sample
from act_rewrite.measure.taps import Tapper, Writer
from act_rewrite.model.model import Model
from act_rewrite.model.scope import Scope, index_scopes
from act_rewrite.model.walk import Body, subgraphs, within

_ELEMENTS_IN_ALL = 1 << 23
_ELEMENTS_AT_LEAST = 1 << 12
_STRETCH = 1 << 16  # leaves a float32 below 1 eight bits of fraction


def local_errors(reference: Reference, saved: Model, changes: Sequence[Change]) -> dict[str, float]:
    """For each change, the new nodes against the old on the same values: the worst sample's relative L2."""
    tapper, scopes = Tapper(reference.model), index_scopes(saved)
    most = max(_ELEMENTS_IN_ALL // len(changes), _ELEMENTS_AT_LEAST)
    for each in changes:
        tapper.sample((each.name, "old"), each.scope, each.result, most)
        tapper.sample((each.name, "new"), each.scope, _graft(tapper, each, scopes[each.scope]), most)
    taps = tapper.outputs()

    runner, samples = reference.runner, reference.samples
    session = runner.open(tapper.finish(), "locally compared")
    tallies = [Tally(each.name) for each in changes if (each.name, "old") in taps]
    for number, sample in enumerate(samples):
        outputs = run_sample(runner, session, sample, number, len(samples))
        for tally in tallies:
            tally.add(outputs[taps[tally.name, "old"]], outputs[taps[tally.name, "new"]])
    return {tally.name: _worst_error(tally) for tally in tallies}


def disturbed(model: Model, changes: Sequence[Change], shares: Mapping[str, float]) -> Model:
    """The model with each element of each change's result off by a share of that size, on average."""
    writer, scopes = Writer(model), index_scopes(model)
    for seed, each in enumerate(changes):
        body, clean = writer.bodies[each.scope], writer.name()
        producer = scopes[each.scope].producers[each.result]
        body.node[producer.position].output[producer.outputs.index(each.result)] = clean

        factor = _factor_near_one(writer, body, clean, shares[each.name] * math.sqrt(3), seed)
        if len(each.types) == 1:
            factor = writer.node(body, "Cast", factor, to=min(each.types))
        elif writer.opset >= 15:
            factor = writer.node(body, "CastLike", factor, clean)
        body.node.add(op_type="Mul", input=[clean, factor], output=[each.result], name=writer.name())
    return writer.finish()


def _factor_near_one(writer: Writer, body: Body, value: str, reach: float, seed: int) -> str:
    """Evenly spread within `reach` of 1. Like a rounding error, it follows from the value's late digits.

    A random op would not do: onnxruntime has no kernel for one from opset 22.
    """

    def op(name: str, *operands: str | float) -> str:
        names = (
            each if isinstance(each, str) else writer.constant(body, each, np.float32) for each in operands
        )
        return writer.node(body, name, *names)

    magnitude = op("Log", op("Abs", writer.node(body, "Cast", value, to=TensorProto.FLOAT)))
    bounded = op("Tanh", op("Div", magnitude, 16))  # also at 0 and at infinity
    stretched = op("Mul", bounded, _STRETCH + seed + 0.5)
    fraction = op("Sub", stretched, op("Floor", stretched))
    return op("Add", op("Mul", op("Sub", fraction, 0.5), 2 * reach), 1)


def _graft(writer: Writer, change: Change, saved: Scope) -> str:
    """Copy the nodes that the saved file has for a change to beside the old ones, and name their result."""
    nodes = change.nodes_in(saved)
    renamed = {name: writer.name() for node in nodes for name in node.outputs if name}
    for node in nodes:
        copy = writer.bodies[change.scope].node.add()
        copy.CopyFrom(node.proto)
        copy.name = writer.name()
        _rename(copy, renamed)
    return renamed.get(change.result, change.result)


def _rename(node: NodeProto, renamed: Mapping[str, str]) -> None:
    inner = (each for graph in subgraphs(node) for body in within(graph) for each in body.node)
    for names in (node.output, node.input, *(each.input for each in inner)):
        names[:] = [renamed.get(name, name) for name in names]


def _worst_error(tally: Tally) -> float:
    drift = tally.result()
    if drift.mismatch or drift.new_nonfinite or drift.lost_nonfinite:
        return math.inf
    return drift.worst["rel_l2"].value if drift.worst else 0.0
