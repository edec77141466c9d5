"""What a runtime offers. Each is a module of this package, and only the worker process imports it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from act_rewrite.options import RunOptions

Values: TypeAlias = dict[str, Any]
"""A model's inputs or outputs by name: arrays, or lists and maps of them."""

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"


class Refused(Exception):
    """The runtime would not load or run a model, and lives on. The message is its reason."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """Where a runtime will run models."""

    provider: str
    version: str
    name: str | None = None
    software: bool = False
    drift_options: Mapping[str, str] = field(default_factory=dict)
    """Settings that make drift exact, and would make timings unlike those in deployment."""
    conflict: str | None = None
    """What is wrong with the installation, although it works."""


class Kernel(NamedTuple):
    op: str
    provider: str


@dataclass(frozen=True)
class Placement:
    """How a model ran. A runtime that cannot tell leaves this empty."""

    kernels: tuple[Kernel, ...] = ()
    on_cpu: frozenset[str] = frozenset()
    """The nodes that another device left to the CPU, under their names from before fusion."""
    threads: int | None = None


class Loaded(Protocol):
    def run(self, sample: Values) -> Values: ...

    def work(self, sample: Values) -> Callable[[], object]:
        """One inference and nothing else, to be timed."""

    def placement(self) -> Placement:
        """That of the first run."""


class Runtime(Protocol):
    def device(self, options: RunOptions) -> Device:
        """Raises CannotMeasure if the device that was asked for does not work."""

    def load(self, graph: bytes, folder: Path, options: RunOptions, timed: bool, exact: bool) -> Loaded:
        """`folder` is where the graph's external data starts from.

        With `exact`, a product with quantised weights is not to quantise its other operand.
        """

    def ops(self) -> set[str]:
        """Every op that the runtime has heard of."""

    def reason(self, error: Exception) -> str:
        """One of the runtime's exceptions in plain words."""
