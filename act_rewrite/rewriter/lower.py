"""The first pass: write each avoided op that is no activation in simpler ops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from act_rewrite.builder import Refusal
from act_rewrite.lowerings import HOLDERS, LOWERINGS, builder_for
from act_rewrite.lowerings.foresight import Foresight
from act_rewrite.lowerings.lowering import Lowering
from act_rewrite.model.model import Model
from act_rewrite.model.opsets import schema
from act_rewrite.model.scope import Node, Scope, index_scopes
from act_rewrite.model.walk import callee, function_id
from act_rewrite.names import Distinct
from act_rewrite.rewriter.apply import apply
from act_rewrite.rewriter.declarations import Tidied, tidy
from act_rewrite.rewriter.patch import Patch
from act_rewrite.rewriter.selecting import EVERY_FOREIGN_OP, Avoided, Filters


@dataclass(frozen=True, eq=False)
class Lowered:
    name: str
    op: str
    lowering: Lowering
    patch: Patch


@dataclass(frozen=True, eq=False)
class Refused:
    name: str
    op: str
    refusal: Refusal


@dataclass(frozen=True, eq=False)
class LeftOut:
    name: str
    op: str
    reason: str


Outcome = Lowered | Refused | LeftOut


@dataclass(frozen=True, eq=False)
class FirstPass:
    before: Sequence[Scope]
    after: Sequence[Scope]
    outcomes: Sequence[Outcome] = ()
    tidied: Tidied = field(default_factory=Tidied)

    @property
    def original(self) -> Model:
        return self.before[0].model

    @property
    def lowered(self) -> list[Lowered]:
        return [each for each in self.outcomes if isinstance(each, Lowered)]


def lower(scopes: Sequence[Scope], avoided: Avoided, filters: Filters) -> FirstPass:
    wanted = {scope: list(_to_lower(scope, avoided)) for scope in scopes} if avoided.names else {}
    if not any(wanted.values()):
        return FirstPass(scopes, scopes)
    types = Foresight(scopes)
    outcomes = list(_outcomes(wanted, types, avoided, filters))
    if not (patches := [each.patch for each in outcomes if isinstance(each, Lowered)]):
        return FirstPass(scopes, scopes, outcomes)
    model = apply(scopes, patches)
    tidied = tidy(model.proto, types.untrue, unname=EVERY_FOREIGN_OP in avoided.names)
    return FirstPass(scopes, index_scopes(model), outcomes, tidied)


def _outcomes(
    wanted: Mapping[Scope, Sequence[Node]], types: Foresight, avoided: Avoided, filters: Filters
) -> Iterator[Outcome]:
    names = Distinct()
    for scope, nodes in wanted.items():
        op = builder_for(scope, types, lambda name: avoided.covers(name, is_foreign=False))
        for node in nodes:
            name, lowering = names.of(node.name), LOWERINGS[node.op]
            if reason := filters.excludes(name):
                yield LeftOut(name, node.op, reason)
                continue
            try:
                yield Lowered(name, node.op, lowering, Patch(scope, node, lowering.build(op, node)))
            except Refusal as refusal:
                yield Refused(name, node.op, refusal)


def _to_lower(scope: Scope, avoided: Avoided) -> Iterator[Node]:
    """Each after those that it depends on, because later ones share what earlier ones build."""
    functions = set(map(function_id, scope.model.proto.functions))
    for node in scope.nodes if scope.is_sorted else scope.order:
        has_lowering = node.op in LOWERINGS and node.op not in HOLDERS and callee(node.proto) not in functions
        if has_lowering and avoided.covers(node.op, is_foreign=not schema(node.op, scope.opset)):
            yield node
