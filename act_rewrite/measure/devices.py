"""Choose an execution provider, and prove that it works before anything is measured on it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

from onnx import parser

from act_rewrite.measure.runtime import CannotMeasure, RuntimeFailure, contained, onnxruntime
from act_rewrite.names import fold, unknown
from act_rewrite.options import RunOptions

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

_SUFFIX = "ExecutionProvider"
_PROBE = '<ir_version: 8, opset_import: ["": 13]> probe (float[4] x) => (float[4] y) { y = Relu(x) }'


@dataclass(frozen=True)
class Device:
    provider: str
    options: Mapping[str, str] = field(default_factory=dict)
    drift_options: Mapping[str, str] = field(default_factory=dict)
    """Settings that make drift exact, and would make timings unlike those in deployment."""
    memory: str | None = None
    """onnxruntime's name for the device's own memory, if tensors can be bound there."""
    plugin: Any = None
    name: str | None = None
    software: bool = False

    def open(self, model: bytes, settings: Any, *, timed: bool) -> Any:
        """An InferenceSession. onnxruntime falls back to the CPU in silence, so its providers are checked."""
        options = {**({} if timed else self.drift_options), **self.options}
        with contained():
            if self.plugin is not None:
                settings.add_provider_for_devices([self.plugin], options)
            providers = [(self.provider, options)] if self.plugin is None else None
            session = onnxruntime().InferenceSession(model, settings, providers, enable_fallback=0)
        if self.provider not in session.get_providers():
            raise CannotMeasure(
                "device", f"onnxruntime could not start {self.provider}. {_advice(self.provider)}"
            )
        return session


def choose_device(options: RunOptions) -> Device:
    """The device that was asked for. `auto` takes a hardware GPU if one works, and else the CPU."""
    if options.provider is not None:
        provider = _provider_named(options.provider)
        finders = [{CUDA: _cuda, WEBGPU: _webgpu}.get(provider, lambda: _built_in(provider))]
    else:
        finders = _FINDERS[options.device]

    reasons = []
    for find in finders:
        try:
            device = replace(find(), options=dict(options.provider_options))
            if device.provider != CPU:
                _probe(device)
        except CannotMeasure as reason:
            reasons.append(str(reason))
        else:
            if not (device.software and options.device == "auto" and options.provider is None):
                return device
    raise CannotMeasure("device", " ".join([*reasons, "To measure on the CPU, pass --device cpu."]))


def _provider_named(typed: str) -> str:
    known = {*onnxruntime().get_all_providers(), *onnxruntime().get_available_providers(), WEBGPU}
    for name in known:
        if fold(typed) in (fold(name), fold(name.removesuffix(_SUFFIX))):
            return str(name)
    short = "exec" not in fold(typed)
    raise unknown(typed, sorted(name.removesuffix(_SUFFIX) if short else name for name in known), "provider")


def _built_in(provider: str) -> Device:
    if provider not in onnxruntime().get_available_providers():
        raise CannotMeasure("device", f"This onnxruntime has no {provider}. {_advice(provider)}")
    return Device(provider)


def _cuda() -> Device:
    device = _built_in(CUDA)
    with suppress(RuntimeFailure), contained():
        onnxruntime().preload_dlls()
    # TF32 is as coarse as the gap between the erf and tanh GELUs.
    return replace(device, drift_options={"use_tf32": "0"}, memory="cuda")


def _webgpu() -> Device:
    adapters = sorted(_webgpu_adapters(), key=lambda each: each.device.type.name != "GPU")
    if not adapters:
        raise CannotMeasure("device", f"WebGPU found no adapter. {_advice(WEBGPU)}")
    hardware = adapters[0].device
    software = hardware.type.name != "GPU"
    name = "software adapter" if software else hardware.metadata.get("Description") or hardware.vendor
    return Device(WEBGPU, memory="webgpu", plugin=adapters[0], name=name or None, software=software)


@cache
def _webgpu_adapters() -> list[Any]:
    runtime = onnxruntime()
    if find_spec("onnxruntime_ep_webgpu") is None:
        raise CannotMeasure(
            "device", "The WebGPU plugin is not installed: install act-rewrite's `webgpu` extra."
        )
    import onnxruntime_ep_webgpu

    with suppress(RuntimeFailure), contained():  # the host program may have registered it
        runtime.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    return [each for each in runtime.get_ep_devices() if each.ep_name == WEBGPU]


def _probe(device: Device) -> None:
    settings = onnxruntime().SessionOptions()
    settings.log_severity_level = 4
    try:
        device.open(parser.parse_model(_PROBE).SerializeToString(), settings, timed=False)
    except RuntimeFailure as failure:
        raise CannotMeasure("device", f"{device.provider} does not start: {failure}.") from failure


def _advice(provider: str) -> str:
    return {
        CUDA: "CUDA needs a GPU, its driver, and the onnxruntime-gpu wheel in place of onnxruntime.",
        WEBGPU: "It needs a GPU with a Vulkan, Metal or Direct3D 12 driver.",
    }.get(provider, "Install a build of onnxruntime that includes it, and the libraries that it needs.")


def _cpu() -> Device:
    return Device(CPU)


_FINDERS: dict[str, list[Callable[[], Device]]] = {
    "cpu": [_cpu],
    "cuda": [_cuda],
    "webgpu": [_webgpu],
    "gpu": [_cuda, _webgpu],
    "auto": [_cuda, _webgpu, _cpu],
}
