"""The two kinds of entry in the catalog."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from act_rewrite.expr.polynomial import Polynomial
from act_rewrite.expr.tree import Composite, Expr, X

Parameters = Mapping[str, float]

RETRAIN = "is a different activation, and a model normally needs retraining after this swap"


def never_a_subgraph(_: Polynomial) -> Parameters:
    """For an activation whose subgraphs are better described as those of another."""
    raise LookupError


@dataclass(frozen=True, eq=False)
class Form:
    """One way to write an activation.

    The names `op` and `contrib` may repeat within an activation, once for each function that it covers.
    """

    name: str
    formula: Callable[..., Expr]
    """Takes x and then the activation's parameters, by name."""
    why: str
    caution: str | None = None
    """A warning for everyone who writes this form; it follows the form's name in a sentence."""
    swap: bool = False
    """Whether the result is another activation of the catalog, and so is found as that one."""
    exact: bool = False
    """Whether `exact` prefers it to an earlier form of the same function."""
    alias: str | None = None

    @property
    def needs_retraining(self) -> bool:
        return self.caution == RETRAIN


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    forms: tuple[Form, ...]
    """The first is the definition. Their order breaks ties when a form is chosen for the user."""
    composites: tuple[Composite, ...] = ()
    """The ops that compute it."""
    parameters: Parameters = field(default_factory=dict)
    """The usual value of each parameter."""
    read: Callable[[Polynomial], Parameters] = lambda _: {}
    """The parameters that a normal form has if it is this activation. It may raise LookupError."""
    spellings: tuple[Callable[..., Expr], ...] = ()
    """Formulas that are found in models but never written, where algebra does not reach a form."""
    gated: bool = False
    """Whether it is x times a gate, so that a scale factor can hide among its constants."""
    cancels: bool = False
    """Whether its forms subtract nearly equal numbers, for which bfloat16 has too few digits."""

    def usual(self, form: Form | None = None) -> Expr:
        """A form, by default the definition, with the usual parameters."""
        return (form or self.forms[0]).formula(X, **self.parameters)
