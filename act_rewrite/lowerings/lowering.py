"""All that is known of one op. Its function's signature says which inputs and attributes are handled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import Parameter, signature
from itertools import zip_longest
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, get_origin

from act_rewrite.builder import Builder, Refusal, Value
from act_rewrite.builder.values import as_inputs
from act_rewrite.lowerings.callers import attributes_of
from act_rewrite.model.opsets import CONTRIB
from act_rewrite.model.scope import Node

Results: TypeAlias = Value | Sequence[Value | None]
Role: TypeAlias = Literal["mask", "cache", "last position", "total length"]

_LEAVE_IT_OUT = "Export the model without that, or without onnxruntime's fusion of this op."


class _Traits(TypedDict, total=False):
    tables: Mapping[str, str]
    roles: Mapping[str, Role]
    holds_activation: bool
    rounds: bool
    may_compute_in_int8: bool


@dataclass(frozen=True, eq=False)
class Lowering:
    op: str
    function: Callable[..., Results]
    """It takes a builder, the inputs in order, and the attributes by keyword."""
    example: str
    """A node that its test lowers: a type and shape for each input, or `-` for none, and then attributes."""
    tables: Mapping[str, str] = field(default_factory=dict)
    """For each input that holds indices, the input that they index."""
    roles: Mapping[str, Role] = field(default_factory=dict)
    """What other inputs mean, so that valid samples can be generated."""
    holds_activation: bool = False
    """Whether its function calls `op.activate`. Such an op is an activation site."""
    rounds: bool = False
    """Whether it ends in a QuantizeLinear, so that at a tie the kernel's result may be one step away."""
    may_compute_in_int8: bool = False
    """Whether onnxruntime may quantise its float input, and that of the nodes which it is lowered to."""

    @cached_property
    def inputs(self) -> list[str]:
        return [each.name for each in self._parameters(Parameter.POSITIONAL_OR_KEYWORD)]

    def build(self, op: Builder, node: Node) -> tuple[Value | None, ...]:
        """A value for each of the node's results, or None for one that nothing reads."""
        return for_each_result(op, node, partial(self.define, op), attributes_of(node, op.scope, op.types))

    def define(
        self, op: Builder, inputs: Sequence[Value | None], attributes: dict[str, Any], _: int = 1
    ) -> Sequence[Value | None]:
        self._check_inputs(inputs)
        self._check_attributes(attributes)
        made = self.function(op, *inputs, **attributes)
        return [made] if isinstance(made, Value) else made

    def _check_inputs(self, inputs: Sequence[Value | None]) -> None:
        formals = self._parameters(Parameter.POSITIONAL_OR_KEYWORD)
        for formal, given in zip_longest(formals, inputs):
            if formal and not given and "None" not in str(formal.annotation):
                raise Refusal(f"it lacks its input {formal.name}")
            if given and not formal and not self._parameters(Parameter.VAR_POSITIONAL):
                raise Refusal(f"{given} is not handled", _LEAVE_IT_OUT)

    def _check_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Those that a function passes on unseen are checked by the standard op that gets them."""
        formals = {each.name: each for each in self._parameters(Parameter.KEYWORD_ONLY)}
        for name, formal in formals.items():
            if formal.default is formal.empty and name not in attributes:
                raise Refusal(f"it lacks its attribute {name}")
        for name, value in attributes.items():
            if name in formals and not _is_of(value, formals[name].annotation):
                raise Refusal(f"its attribute {name} has the wrong type")
            if name not in formals and not self._parameters(Parameter.VAR_KEYWORD):
                raise Refusal(f"its attribute {name} is not handled", _LEAVE_IT_OUT)

    def _parameters(self, kind: object) -> list[Parameter]:
        return [each for each in self._signature if each.kind is kind]

    @cached_property
    def _signature(self) -> list[Parameter]:
        return list(signature(self.function).parameters.values())[1:]


def for_each_result(
    op: Builder,
    node: Node,
    write: Callable[[list[Value | None], dict[str, Any]], Sequence[Value | None]],
    attributes: dict[str, Any],
) -> tuple[Value | None, ...]:
    """What `write` makes of a node's inputs and attributes, with None for a result that nothing reads."""
    if not any(node.outputs):
        raise Refusal("it has no result")
    inputs = as_inputs(op.named(name) if name else None for name in node.inputs)
    try:
        results = dict(enumerate(write(inputs, attributes)))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refusal("its attributes or shapes are not ones that the op defines") from error

    wanted = [index for index, name in enumerate(node.outputs) if name and op.scope.uses[name]]
    for index in wanted:
        if results.get(index) is None:
            raise Refusal(f"its result {index}, '{node.outputs[index]}', is not handled", _LEAVE_IT_OUT)
    return tuple(
        results.get(index) if index in (wanted or [0]) else None for index in range(len(node.outputs))
    )


def _is_of(value: object, annotation: Any) -> bool:
    if annotation is float:
        return isinstance(value, int | float)
    return isinstance(value, tuple if get_origin(annotation) is tuple else annotation)


def lowers(
    op: str, example: str, *, domain: str = CONTRIB, **traits: Unpack[_Traits]
) -> Callable[[Callable[..., Results]], Lowering]:
    """Declare a function to be what an op means. Its docstring's first line goes into the docs."""
    return lambda function: Lowering(f"{domain}.{op}" if domain else op, function, example, **traits)
