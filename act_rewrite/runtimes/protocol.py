"""What a runtime offers. Each is a module of this package, and only the worker process imports it."""

from collections.abc import Callable, Mapping, Sequence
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
QNN = "QNNExecutionProvider"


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
    options: Mapping[str, str] = field(default_factory=dict)
    """Settings that are always made, unless the user makes them otherwise."""
    bits: int = 32
    """The width in which it computes a float32 model."""
    reads_files: bool = False
    """Whether a model must be given as a file."""
    needs_fixed_sizes: bool = False
    tells_placement: bool = False
    """Whether it says which nodes it leaves to the CPU, where others refuse the model."""


class Given(NamedTuple):
    """A model on its way to a runtime."""

    path: Path
    """Its file or, with a `graph`, the folder from which that graph's external data starts."""
    graph: bytes
    outputs: Sequence[str]


class Kernel(NamedTuple):
    op: str
    provider: str


@dataclass(frozen=True)
class Placement:
    """How a model ran. A runtime that cannot tell leaves this empty."""

    kernels: tuple[Kernel, ...] = ()
    on_cpu: Mapping[str, str] = field(default_factory=dict)
    """The op of each node that another device left to the CPU, by its name from before fusion."""
    threads: int | None = None
    partitions: int | None = None
    """In how many pieces a device that compiles graphs took the model."""


class Loaded(Protocol):
    def run(self, sample: Values) -> Values: ...

    def work(self, sample: Values) -> Callable[[], object]:
        """One inference and nothing else, to be timed. Whatever must be compiled for it is by now."""

    def placement(self) -> Placement:
        """That of a run so far."""


class Runtime(Protocol):
    def device(self, options: RunOptions) -> Device:
        """Raises CannotMeasure if the device that was asked for does not work."""

    def load(self, model: Given, options: RunOptions, timed: bool, exact: bool) -> Loaded:
        """With `exact`, a product with quantised weights is not to quantise its other operand."""

    def reason(self, error: Exception) -> str:
        """One of the runtime's exceptions in plain words."""
