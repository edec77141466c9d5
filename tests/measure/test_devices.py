import onnxruntime
import pytest

from act_rewrite import Options, UsageError
from act_rewrite.measure.devices import CPU, CUDA, WEBGPU, choose_device
from act_rewrite.measure.runtime import CannotMeasure
from tests.helpers import FAST_GELU, TRANSFORMER, build, codes, measured, report


def webgpu_obstacle():
    try:
        choose_device(Options(device="webgpu"))
    except CannotMeasure as obstacle:
        return str(obstacle)
    return None


needs_webgpu = pytest.mark.skipif(bool(obstacle := webgpu_obstacle()), reason=str(obstacle))
without_cuda = pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="CUDA is installed")


@without_cuda
@pytest.mark.parametrize("choice", [("--device", "CUDA"), ("--provider", "tensorrt")])
def test_a_device_that_is_not_there_is_exit_4_with_no_figures(choice):
    result = report(build(FAST_GELU), *choice, exit_code=4)
    assert [result[key] for key in ("verdict", "output", "drift", "latency")] == [
        "inconclusive",
        None,
        None,
        None,
    ]
    assert "--device cpu" in result["failures"][0]["message"]


@without_cuda
def test_a_gpu_wheel_that_falls_back_to_the_cpu_is_caught(monkeypatch):
    """That wheel lists CUDA with no GPU present, prints a banner, and opens the session on the CPU."""
    real, asked = onnxruntime.InferenceSession, []

    def falling_back(model, settings, providers, **keywords):
        asked.extend(providers or ())
        print("*** EP Error ***")
        return real(model, settings, [CPU], **keywords)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", falling_back)
    assert (
        "could not start CUDA"
        in report(build(FAST_GELU), "--device=cuda", exit_code=4)["failures"][0]["message"]
    )
    assert asked == [(CUDA, {"use_tf32": "0"})]
    assert report("model.onnx", "--no-latency")["device"]["provider"] == CPU


def test_a_provider_that_runs_no_node_was_not_used():
    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this build has no second provider")
    assert "No node" in report(build(FAST_GELU), "--provider=azure", exit_code=4)["failures"][0]["message"]


def test_a_misspelt_device_or_provider_is_a_usage_error():
    with pytest.raises(UsageError, match="Did you mean 'cuda'"):
        Options(device="cdua")
    with pytest.raises(UsageError, match="Did you mean 'CUDAExecutionProvider'"):
        choose_device(Options(provider="CUDAExecutionProvder"))


@needs_webgpu
def test_the_main_job_on_webgpu():
    result = report(TRANSFORMER, "--gelu=sigmoid", "--device=webgpu", "-o", "out.onnx", "--trace")
    on_cpu = measured(TRANSFORMER, gelu="sigmoid", dry_run=True)
    assert result["device"]["provider"] == WEBGPU
    assert result["device"]["nodes"][WEBGPU] > 20
    assert result["drift"]["outputs"][0]["rel_l2"] == pytest.approx(on_cpu.drift.outputs[0].rel_l2, rel=0.01)
    assert result["latency"]["ratio"] > 0
    assert result["device"]["software"] == (
        "software-adapter" in [each["code"] for each in result["warnings"]]
    )


@needs_webgpu
def test_auto_never_takes_a_software_adapter():
    assert not choose_device(Options()).software
    assert choose_device(Options(device="gpu")).provider != CPU


@needs_webgpu
def test_webgpu_shows_the_float16_overflow_that_the_cpu_hides():
    stable = "m = Relu(x) a = Abs(x) n = Neg(a) e = Exp(n) p = Add(e, 1) l = Log(p) y = Add(m, l)"
    options = {"forms": {"softplus": "threshold"}, "ranges": {"x": (12, 19)}}
    model = build(stable, dtype="float16")
    assert measured(model, **options).verdict == "pass"
    assert codes(measured(model, **options, device="webgpu").failures) == ["new-nonfinite"]


@needs_webgpu
def test_a_rewritten_site_that_falls_to_the_cpu_is_warned_of():
    model = build("n = Exp(x) a = Abs(n) b = Add(a, 1) y = Div(n, b)")
    assert "cpu-fallback" in codes(measured(model, forms={"softsign": "op"}, device="webgpu").warnings)
    assert "cpu-fallback" not in codes(
        measured(build("y = Sigmoid(x)"), forms={"sigmoid": "tanh"}, device="webgpu").warnings
    )
