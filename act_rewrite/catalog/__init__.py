"""What the activations are: one file for each family, and one expression for each form."""

from act_rewrite.catalog.activation import Activation
from act_rewrite.catalog.elementary import LOG, SCALED_TANH, SIGMOID, SQRT, TANH
from act_rewrite.catalog.exponential import CELU, ELU, SELU
from act_rewrite.catalog.gelu import GELU
from act_rewrite.catalog.hard import HARDSIGMOID, HARDSWISH
from act_rewrite.catalog.rectifiers import HARDTANH, LEAKY_RELU, PRELU, RELU
from act_rewrite.catalog.silu import SILU
from act_rewrite.catalog.soft import MISH, SOFTPLUS, SOFTSIGN
from act_rewrite.catalog.softmax import LOG_SOFTMAX
from act_rewrite.catalog.thresholds import SHRINK, THRESHOLDED_RELU
from act_rewrite.names import choose, fold

# Where two activations are the same function, the earlier one names it: a ReLU is no leaky ReLU.
ACTIVATIONS = {
    each.name: each
    for each in (
        GELU,
        SILU,
        HARDSWISH,
        HARDSIGMOID,
        SOFTPLUS,
        SOFTSIGN,
        MISH,
        LOG_SOFTMAX,
        RELU,
        LEAKY_RELU,
        PRELU,
        HARDTANH,
        ELU,
        SELU,
        CELU,
        THRESHOLDED_RELU,
        SHRINK,
        SIGMOID,
        TANH,
        SCALED_TANH,
        SQRT,
        LOG,
    )
}

COMPOSITES = {each.op: each for activation in ACTIVATIONS.values() for each in activation.composites}


def activation_named(typed: str) -> Activation:
    """It may also be typed as its op is, with no hyphen."""
    joined = {name.replace("-", ""): name for name in ACTIVATIONS}
    return ACTIVATIONS[joined.get(fold(typed)) or choose(typed, ACTIVATIONS, "activation")]


def form_names(activation: Activation) -> list[str]:
    return [*dict.fromkeys(form.name for form in activation.forms), "exact", "keep"]


def form_named(activation: Activation, typed: str) -> str:
    aliases = {form.alias: form.name for form in activation.forms if form.alias}
    name = choose(typed, [*form_names(activation), *aliases], f"{activation.name} form")
    return aliases.get(name, name)
