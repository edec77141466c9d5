"""Old nodes against new on the same values, which tells a wrong rewrite from a sensitive model."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from act_rewrite.measure.change import Change
from act_rewrite.measure.drift.tally import Tally
from act_rewrite.measure.reference import Reference, run_sample
from act_rewrite.measure.taps import Tapper, Writer
from act_rewrite.model.model import Model
from act_rewrite.model.scope import Scope, index_scopes
from act_rewrite.model.walk import subgraphs, within

_ELEMENTS_IN_ALL = 1 << 23
_ELEMENTS_AT_LEAST = 1 << 12


class LocalError(NamedTuple):
    rel_l2: float = 0
    """That of the worst sample."""
    max_abs: float = 0
    mean_abs: float = 0


def local_errors(reference: Reference, saved: Model, changes: Sequence[Change]) -> dict[Change, LocalError]:
    """For each change that can be observed."""
    tapper, scopes = Tapper(reference.model), index_scopes(saved)
    most = max(_ELEMENTS_IN_ALL // len(changes), _ELEMENTS_AT_LEAST)
    for each in changes:
        number = each.scope.number
        tapper.sample((each, "old"), number, each.result, most)
        tapper.sample((each, "new"), number, _graft(tapper, each, scopes[number]), most)
    taps = tapper.outputs()

    runner, samples = reference.runner, reference.samples
    session = runner.open(tapper.finish(), "locally compared")
    tallies = {each: Tally(each.name) for each in changes if (each, "old") in taps}
    for number, sample in enumerate(samples):
        outputs = run_sample(runner, session, sample, number, len(samples))
        for each, tally in tallies.items():
            tally.add(outputs[taps[each, "old"]], outputs[taps[each, "new"]])
    return {each: _error(tally) for each, tally in tallies.items()}


def _graft(writer: Writer, change: Change, saved: Scope) -> str:
    """Copy the nodes that the saved file has for a change to beside the old ones, and name their result."""
    body, nodes = writer.bodies[saved.number], change.nodes_in(saved)
    renamed = {name: writer.name() for node in nodes for name in node.outputs if name}
    for name in dict.fromkeys(name for node in nodes for name in node.reads):
        if not change.scope.owner(name) and (stored := saved.stored(name)):
            renamed[name] = writer.node(
                body, "Constant", value=_adopted(writer.model, stored.tensor, saved.model)
            )
    for node in nodes:
        if node.outputs[0] == change.result or not saved.stored(node.outputs[0]):
            copy = body.node.add()
            copy.CopyFrom(node.proto)
            copy.name = writer.name()
            _rename(copy, renamed)
    return renamed.get(change.result, change.result)


def _adopted(model: Model, tensor: TensorProto, source: Model) -> TensorProto:
    if (span := source.span(tensor)) is None:
        return tensor
    model.attach(own := TensorProto(data_type=tensor.data_type, dims=tensor.dims), span)
    return own


def _rename(node: NodeProto, renamed: Mapping[str, str]) -> None:
    inner = (each for graph in subgraphs(node) for body in within(graph) for each in body.node)
    for names in (node.output, node.input, *(each.input for each in inner)):
        names[:] = [renamed.get(name, name) for name in names]


def _error(tally: Tally) -> LocalError:
    drift = tally.result()
    if drift.mismatch or drift.new_nonfinite or drift.lost_nonfinite:
        return LocalError(math.inf, math.inf, math.inf)
    return LocalError(
        drift.worst["rel_l2"].value if drift.worst else 0, drift.max_abs or 0, drift.mean_abs or 0
    )
