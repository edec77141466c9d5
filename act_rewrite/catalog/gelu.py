"""GELU: x times the normal distribution function (Hendrycks and Gimpel, 2016), and its approximations.

The grouping of `erf`, `tanh` and `pow` is the one that onnxruntime fuses into a single kernel.
"""

import math

from act_rewrite.catalog.activation import Activation, Form
from act_rewrite.catalog.silu import QuickGelu, Swish
from act_rewrite.expr.tree import Expr, clip, composite, erf, sigmoid, tanh

K = math.sqrt(2 / math.pi)
C = 0.044715


def erf_gelu(x: Expr) -> Expr:
    return (x * 0.5) * (erf(x / math.sqrt(2)) + 1)


def tanh_gelu(x: Expr) -> Expr:
    return (x * 0.5) * (tanh((x * K) * ((x * C) * x + 1)) + 1)


def quintic_gelu(x: Expr) -> Expr:
    """A minimax fit. The clip keeps the negative fifth-order term from turning the curve back."""
    z = clip(x, -6, 6)
    return x * sigmoid(z * (1.59501577 + (z * z) * (0.074011292 - 0.00070303358 * (z * z))))


def _by_mode(x: Expr, approximate: str) -> Expr:
    return {"none": erf_gelu, "tanh": tanh_gelu}[approximate](x)


Gelu = composite("Gelu", _by_mode, approximate="none")
ContribGelu = composite("com.microsoft.Gelu", erf_gelu)
FastGelu = composite("com.microsoft.FastGelu", tanh_gelu)

GELU = Activation(
    "gelu",
    gated=True,
    composites=(Gelu, ContribGelu, FastGelu, QuickGelu, Swish),
    forms=(
        Form("erf", erf_gelu, "the definition"),
        Form("tanh", tanh_gelu, "the cubic approximation, with no Pow", alias="tanh-cubic"),
        Form(
            "pow",
            lambda x: (x * 0.5) * (tanh((x + x**3 * C) * K) + 1),
            "the cubic approximation as most importers match it",
            caution="raises negative numbers to a power, which gives NaN on some GPUs",
            alias="pow-based",
        ),
        Form("sigmoid", lambda x: x * sigmoid(x * 1.702), "three ops"),
        Form(
            "logistic",
            lambda x: x * sigmoid(x * (2 * K + (x * (2 * K * C)) * x)),
            "the cubic approximation from Mul, Add and Sigmoid alone",
        ),
        Form("quintic", quintic_gelu, "the closest form without Erf"),
        Form("hard", lambda x: x * clip(x * 0.27782 + 0.5, 0, 1), "no transcendental op"),
        Form("op", Gelu, "the standard op, for erf sites"),
        Form("op", lambda x: Gelu(x, approximate="tanh"), "the standard op, for cubic sites"),
        Form("op", lambda x: Swish(x, alpha=1.702), "the standard op, for sigmoid sites"),
        Form("contrib", ContribGelu, "onnxruntime's op, for erf sites"),
        Form("contrib", FastGelu, "onnxruntime's op, for cubic sites"),
        Form("contrib", QuickGelu, "onnxruntime's op, for sigmoid sites"),
    ),
)
