"""What a caller can ask for. Each layer takes only its own group; `Options` is all of them together."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from act_rewrite.errors import UsageError
from act_rewrite.names import choose, fold

AnyPath: TypeAlias = str | PathLike[str]

Limit: TypeAlias = float | Mapping[str | None, float] | None
"""One number for every output, or a number by output name or glob, with the key None for all the others."""

Score: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, Any]], float]
"""Of a model's outputs and a sample. Higher is better."""

_Kind = TypeVar("_Kind", bound="CompareOptions")
_Number = TypeVar("_Number", int, float)

DEVICES = ("auto", "cpu", "gpu", "cuda", "webgpu")
OPT_LEVELS = ("off", "basic", "extended", "all")
_LEVELS_AS_ONNXRUNTIME_NAMES_THEM = {
    **dict.fromkeys(("0", "none", "disable", "disabled", "disable-all"), "off"),
    "1": "basic",
    "2": "extended",
    "99": "all",
}
MAX_SAMPLES = 10_000
LOWEST_OPSET = 11


class _Unset(float):
    """A default that can be told from the same number typed."""


USUAL_BUDGET = _Unset(20)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What to rewrite. If nothing is selected, `portable` is."""

    gelu: str | None = None
    forms: Mapping[str, str] = field(default_factory=dict)
    """A form for each named activation."""
    site_forms: Mapping[str, str] = field(default_factory=dict)
    """A form for each named site, which wins over its activation's."""
    portable: bool = False
    avoid: Sequence[str] = ()
    fuse: bool = False
    fold_scales: bool = False
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    allow_missing: bool = False
    opset: int | None = None
    freeze_initializers: bool = False
    qdq: bool = False
    fit_float16: bool = False
    unfuse: Sequence[str] = ()

    is_for_one_of_several: ClassVar[bool] = False
    """Whether a named activation or site may be in another model instead."""


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """Which inputs the models run on."""

    inputs: AnyPath | Iterable[Mapping[str, Any]] | None = None
    tokenizer: AnyPath | None = None
    preprocessor: AnyPath | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    samples: int | None = None
    seed: int = 0
    save_inputs: AnyPath | None = None

    @property
    def inputs_path(self) -> Path | None:
        return Path(self.inputs) if isinstance(self.inputs, str | PathLike) else None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a runtime runs the models."""

    device: str = "auto"
    provider: str | None = None
    provider_options: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    opt_level: str = "all"
    latency: bool = True
    timeout: float | None = None
    """The seconds that one load or run of a model may take."""

    def run_options(self) -> "RunOptions":
        """This group alone, as plain data that can be sent to another process."""
        values = {each.name: getattr(self, each.name) for each in fields(RunOptions)}
        values["provider_options"] = dict(self.provider_options)
        return RunOptions(**values)


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    """The runtime that the model is meant for."""

    target: AnyPath | None = None
    """A name, or a TOML file."""
    allow_fallback: bool = False


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the gate allows."""

    max_abs: Limit = None
    max_rel_l2: Limit = None
    min_cosine: Limit = None
    min_top1: Limit = None
    max_kl: Limit = None
    min_recall: Limit = None
    max_score_drop: Limit = None
    score: AnyPath | Score | None = None
    max_slowdown: float | None = None
    max_size_change: float | None = None
    per_sample: bool = False
    class_axis: int | Mapping[str | None, int] | None = None

    def drift_limits(self) -> dict[str, Mapping[str | None, float]]:
        """The limits on outputs that are set, by option name and then by output."""
        given = {
            "max-abs": self.max_abs,
            "max-rel-l2": self.max_rel_l2,
            "min-cosine": self.min_cosine,
            "min-top1": self.min_top1,
            "max-kl": self.max_kl,
            "min-recall": self.min_recall,
            "max-score-drop": self.max_score_drop,
        }
        return {name: by_output for name, limit in given.items() if (by_output := _by_output(limit))}

    @property
    def has_task_limits(self) -> bool:
        return self.drift_limits() != self.without_tasks().drift_limits()

    def without_tasks(self) -> Self:
        """For a look at one sample or one part, of which a task's figures say nothing."""
        return replace(self, max_kl=None, min_recall=None, max_score_drop=None, score=None)

    def class_axes(self) -> Mapping[str | None, int]:
        return _by_output(self.class_axis)


@dataclass(frozen=True, kw_only=True)
class CompareOptions(InputOptions, RunOptions, TargetOptions, Limits):
    """The options of `compare`."""

    trace: bool = False
    save_repro: AnyPath | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", choose(self.device, DEVICES, "device"))
        level = fold(self.opt_level).removeprefix("ort-").removeprefix("enable-")
        level = _LEVELS_AS_ONNXRUNTIME_NAMES_THEM.get(level, level)
        object.__setattr__(self, "opt_level", choose(level, OPT_LEVELS, "optimisation level"))
        _require(self.provider is None or self.device == "auto", "Pass --device or --provider, not both.")
        if self.save_repro is not None:
            object.__setattr__(self, "trace", True)
        _within("samples", self.samples, 1, MAX_SAMPLES)
        _within("seed", self.seed, 0)
        _within("threads", self.threads, 1, 1024)
        _within("timeout", self.timeout, 0.001, 1e6)
        _within("max-slowdown", self.max_slowdown, 0.01)
        _within("max-size-change", self.max_size_change, 0)
        _require(
            self.latency or self.max_slowdown is None, "--max-slowdown cannot be checked with --no-latency."
        )
        for size in self.dims.values():
            _within("dim", size, 0)
        for size in (size for shape in self.shapes.values() for size in shape):
            _within("shape", size, 0)
        for name, (low, high) in self.ranges.items():
            _require(low <= high and math.isfinite(high - low), f"--range {name} needs finite LO <= HI.")
        _require(
            self.inputs is None or not (self.dims or self.shapes or self.ranges),
            "--dim, --shape and --range describe generated inputs, so they cannot go with --inputs.",
        )
        _require(
            self.inputs is not None or (self.tokenizer is None and self.preprocessor is None),
            "--tokenizer and --preprocessor prepare the text or the images of --inputs, which is not given.",
        )
        for name, by_output in self.drift_limits().items():
            for limit in by_output.values():
                _within(name, limit, -1 if name == "min-cosine" else 0, 1 if "min" in name else math.inf)


@dataclass(frozen=True, kw_only=True)
class Options(Selection, CompareOptions):
    """The options of `rewrite`."""

    output: AnyPath | None = None
    keep_failed: bool = False
    dry_run: bool = False
    verify: bool = True
    auto: bool = False
    time_budget: float = USUAL_BUDGET

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("avoid", "only", "skip", "unfuse"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        _within("opset", self.opset, LOWEST_OPSET)
        _within("time-budget", self.time_budget, 0.1)
        _require(
            self.verify or not (self.auto or self.trace or self.save_inputs or self.fit_float16),
            "--auto, --trace, --fit-float16 and --save-inputs run the model, "
            "so they cannot go with --no-verify.",
        )
        _require(self.latency or not self.auto, "--auto times the model, so it cannot go with --no-latency.")

    def output_for(self, model: Path) -> Path:
        name = f"{model.stem}.rewritten.onnx"
        if self.output is None:
            return model.parent / name
        return Path(self.output, name) if self.output_is_a_folder else Path(self.output)

    @property
    def output_is_a_folder(self) -> bool:
        return self.output is not None and os.fspath(self.output).endswith(("/", os.sep))


def recast(options: CompareOptions, kind: type[_Kind], **changes: Any) -> _Kind:
    """As an instance of a class that has no field which they lack."""
    values: dict[str, Any] = {each.name: getattr(options, each.name) for each in fields(kind)}
    return kind(**values | changes)


def _by_output(setting: _Number | Mapping[str | None, _Number] | None) -> Mapping[str | None, _Number]:
    if setting is None:
        return {}
    return setting if isinstance(setting, Mapping) else {None: setting}


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


def _within(option: str, value: float | None, low: float, high: float = math.inf) -> None:
    bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
    _require(value is None or low <= value <= high, f"--{option} must be {bounds}, not {value}.")
