"""What ops mean, in simpler ops. Each family has a file, and each op one function in it."""

from collections.abc import Callable

from act_rewrite.builder import Builder
from act_rewrite.lowerings import (
    attention,
    grouped_attention,
    holders,
    linear,
    norms,
    quantised_ops,
    quantised_weights,
    rotary,
    standard,
    twins,
)
from act_rewrite.lowerings.lowering import Lowering
from act_rewrite.model.scope import Scope
from act_rewrite.model.types import Types

FAMILIES = {
    "Norms": [norms],
    "Attention": [attention, grouped_attention, rotary],
    "Linear": [linear],
    "Twins of standard ops": [twins],
    "Quantised weights": [quantised_weights],
    "Quantised ops": [quantised_ops],
    "Ops that hold an activation": [holders],
    "Standard ops": [standard],
}


def members(family: str) -> list[Lowering]:
    return [
        each for module in FAMILIES[family] for each in vars(module).values() if isinstance(each, Lowering)
    ]


LOWERINGS = {each.op: each for family in FAMILIES for each in members(family)}
HOLDERS = {op: each for op, each in LOWERINGS.items() if each.holds_activation}

_DEFINITIONS = {op: each.function for op, each in LOWERINGS.items() if "." not in op}


def builder_for(scope: Scope, types: Types, is_avoided: Callable[[str], bool] = lambda _: False) -> Builder:
    return Builder(scope, types, definitions=_DEFINITIONS, is_avoided=is_avoided)
