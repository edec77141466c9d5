"""The activations that are themselves primitive ops."""

from act_rewrite.catalog.activation import Activation, Form
from act_rewrite.catalog.hard import HardSigmoid
from act_rewrite.expr.tree import clip, log, sigmoid, sqrt, tanh

SIGMOID = Activation(
    "sigmoid",
    forms=(
        Form("op", sigmoid, "the standard op"),
        Form("tanh", lambda x: tanh(x * 0.5) * 0.5 + 0.5, "no Sigmoid"),
        Form("hard", lambda x: HardSigmoid(x, alpha=1 / 6), "no transcendental op", swap=True),
    ),
)

TANH = Activation(
    "tanh",
    forms=(
        Form("op", tanh, "the standard op"),
        Form("sigmoid", lambda x: sigmoid(x * 2) * 2 - 1, "no Tanh"),
        Form("hard", lambda x: clip(x, -1, 1), "no transcendental op", swap=True),
    ),
)

SQRT = Activation(
    "sqrt",
    forms=(
        Form("op", sqrt, "the standard op"),
        Form("pow", lambda x: x**0.5, "no Sqrt"),
    ),
)

LOG = Activation("log", forms=(Form("op", log, "the standard op"),))
