"""One model, loaded in onnxruntime."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, helper

from act_rewrite.measure.devices import CPU, Device
from act_rewrite.measure.inputs.spec import Sample
from act_rewrite.measure.runtime import contained, onnxruntime
from act_rewrite.model.model import Model
from act_rewrite.model.walk import all_nodes, op_name

_LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}


@dataclass(frozen=True)
class Setup:
    """How every session of a run is opened, so that only the models differ."""

    device: Device
    opt_level: str = "all"
    threads: int | None = None
    timed: bool = False


class Kernel(NamedTuple):
    node: str
    op: str
    provider: str


class Session:
    """Loading and running raise RuntimeFailure. A `profiled` session records what its first run executes."""

    def __init__(self, model: Model, setup: Setup, *, profiled: bool = False) -> None:
        self.setup = setup
        self.kernels: list[Kernel] = []
        proto, folder = model.for_runtime()
        self.is_random = _seed_random_ops(proto)
        _name_nodes(proto)

        runtime = onnxruntime()
        settings = runtime.SessionOptions()
        settings.log_severity_level = 4
        settings.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, _LEVELS[setup.opt_level])
        settings.intra_op_num_threads = setup.threads or 0
        # Idle threads of one session would otherwise spin, and take the cores from the other.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        with contained():
            settings.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(folder)
            )
        self._is_profiling = profiled
        if profiled:
            scratch = tempfile.mkdtemp(prefix="act-rewrite-")
            weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
            settings.enable_profiling = True
            settings.profile_file_prefix = str(Path(scratch, "profile"))
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self._session = setup.device.open(proto.SerializeToString(), settings, timed=setup.timed)
        self.output_names: list[str] = [each.name for each in self._session.get_outputs()]

    def run(self, sample: Sample) -> dict[str, Any]:
        with contained():
            outputs = self._session.run(None, sample, self._quiet)
            if self._is_profiling:
                self.kernels = _kernels(Path(self._session.end_profiling()))
                self._is_profiling = False
        return dict(zip(self.output_names, outputs, strict=True))

    def runner(self, sample: Sample) -> Callable[[], object]:
        """One inference and nothing else. On a GPU, the inputs are already there and outputs stay there."""
        memory = self.setup.device.memory
        plain = all(not isinstance(each, list) and each.dtype != object for each in sample.values())
        if (
            memory is None
            or not plain
            or any(each.type[:6] != "tensor" for each in self._session.get_outputs())
        ):
            return partial(self._session.run, self.output_names, sample, self._quiet)

        binding = self._session.io_binding()
        values = {
            name: onnxruntime().OrtValue.ortvalue_from_numpy(each, memory, 0) for name, each in sample.items()
        }

        def run() -> None:
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
            for name in self.output_names:  # bound afresh, since an output's shape may depend on the run
                binding.bind_output(name, memory)
            self._session.run_with_iobinding(binding, self._quiet)
            binding.synchronize_outputs()

        return run

    def nodes_on_cpu(self) -> set[str]:
        """The nodes that the device left to the CPU, under their names from before fusion."""
        assignments = self._session.get_provider_graph_assignment_info()
        return {node.name for each in assignments if each.ep_name == CPU for node in each.get_nodes()}

    @cached_property
    def _quiet(self) -> Any:
        options = onnxruntime().RunOptions()
        options.log_severity_level = 4
        return options


def _seed_random_ops(proto: ModelProto) -> bool:
    """Unseeded nodes draw by their index in the graph, so that any rewrite would change their noise."""
    random = [
        node
        for node in all_nodes(proto)
        if op_name(node) in _RANDOM or (op_name(node) == "Dropout" and any(node.input[2:]))
    ]
    for seed, node in enumerate(random, start=1):
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(
                helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )
    return bool(random)


def _name_nodes(proto: ModelProto) -> None:
    """Give an unnamed node the name that reports use for it, which is that of its result."""
    nodes = list(all_nodes(proto))
    taken = {node.name for node in nodes}
    for node in nodes:
        if not node.name and node.output and node.output[0] not in taken:
            node.name = node.output[0]


def _kernels(profile: Path) -> list[Kernel]:
    events = json.loads(profile.read_text("utf-8", "replace"), strict=False)
    ran = {
        (each["args"].get("node_index"), each["name"]): Kernel(
            each["name"], each["args"]["op_name"], each["args"]["provider"]
        )
        for each in events
        if each["cat"] == "Node" and "provider" in each["args"]
    }
    return [kernel for kernel in ran.values() if not kernel.op.startswith("Memcpy")]
