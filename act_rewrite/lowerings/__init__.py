"""What ops mean, in simpler ops. Each family has a file, and each op one function in it."""

from act_rewrite.lowerings import (
    arithmetic,
    attention,
    grouped_attention,
    holders,
    linear,
    norms,
    quantised_ops,
    quantised_weights,
    rotary,
    standard,
    standard_attention,
    twins,
)
from act_rewrite.lowerings.lowering import Lowering

FAMILIES = {
    "Norms": [norms],
    "Attention": [attention, grouped_attention, rotary],
    "Linear": [linear],
    "Twins of standard ops": [twins],
    "Quantised weights": [quantised_weights],
    "Quantised ops": [quantised_ops],
    "Ops that hold an activation": [holders],
    "Standard ops": [standard, standard_attention, arithmetic],
}


def members(family: str) -> list[Lowering]:
    return [
        each for module in FAMILIES[family] for each in vars(module).values() if isinstance(each, Lowering)
    ]


LOWERINGS = {each.op: each for family in FAMILIES for each in members(family)}
HOLDERS = {op: each for op, each in LOWERINGS.items() if each.holds_activation}
