"""Every option of the command line, in the groups in which --help shows them."""

from pathlib import Path
from typing import Any

import click

from act_rewrite import targets
from act_rewrite.cli import values
from act_rewrite.cli.values import Assignment, Setting, completing
from act_rewrite.options import DEVICES, OPT_LEVELS, Options

PATH = click.Path(path_type=Path, readable=False)


def _flag(names: str, help: str, **settings: Any) -> click.Option:
    if isinstance(settings.get("type"), Assignment):
        settings["multiple"] = True
    return click.Option(names.split(), help=help, **settings)


def _switch(names: str, help: str) -> click.Option:
    return _flag(names, help, is_flag=True)


def _path(names: str, help: str) -> click.Option:
    return _flag(names, help, type=PATH, metavar="PATH")


def _limit(name: str, help: str) -> click.Option:
    return _flag(name, help, type=Assignment("[OUTPUT=]X", float, needs_name=False))


SELECTION = [
    _flag(
        "--gelu",
        "Write every GELU as FORM, such as erf, tanh or sigmoid. `act-rewrite forms gelu` lists them.",
        metavar="FORM",
        shell_complete=completing(values.gelu_forms),
    ),
    _flag(
        "--set forms",
        "Write an activation as FORM. `act-rewrite forms` lists them.",
        type=Assignment("ACTIVATION=FORM"),
        shell_complete=completing(values.assignments),
    ),
    _flag("--site site_forms", "Write one site as FORM.", type=Assignment("NAME=FORM")),
    _switch(
        "--portable", "Lower contrib activations to standard ops. The default when nothing else is selected."
    ),
    _switch(
        "--fuse", "Fold activations into the Conv, Gemm or bias before them, as onnxruntime's fused ops."
    ),
    _switch(
        "--fold-scales",
        "Respell a scalar Mul and Add beside an activation, so that the runtime can fuse them.",
    ),
    _switch(
        "--auto", "Measure the forms and keep the fastest. Approximations compete if a drift limit is set."
    ),
    _flag(
        "--time-budget",
        f"Bound the search of --auto. [default: {Options.time_budget:g}, and more for a target]",
        type=float,
        metavar="SECONDS",
    ),
    _switch(
        "--freeze-initializers", "Take initializers that are also inputs as constants, and drop those inputs."
    ),
    _switch("--qdq", "In a site between Q/DQ pairs, quantise each new edge too."),
    _flag("--only", "Rewrite only the sites whose name matches.", metavar="GLOB", multiple=True),
    _flag("--skip", "Leave the sites whose name matches.", metavar="GLOB", multiple=True),
    _switch("--allow-missing", "Pass even if a named activation has no site that can take the form."),
]
PORTING = [
    _flag(
        "--avoid",
        "Rewrite for a target that lacks these ops. `contrib` means every non-standard op.",
        metavar="OP[,OP]",
        multiple=True,
    ),
    _flag(
        "--opset", "Write the model at this opset, up or down, from 11 to the newest.", type=int, metavar="N"
    ),
    _switch("--fit-float16", "Rescale by powers of two where a value on the samples would overflow float16."),
    _flag(
        "--unfuse",
        "Keep a runtime from fusing the nodes whose name matches with what follows.",
        metavar="GLOB",
        multiple=True,
    ),
]
TARGET = [
    _flag(
        "--target",
        "The runtime that the model is meant for: tract, opencv, openvino or qnn, which are run; "
        "tensorrt-8, tensorrt-10, dla, rknn, coreml or FILE.toml, which are lists of ops.",
        metavar="NAME",
        shell_complete=completing(targets.names),
    ),
    _switch("--allow-fallback", "Pass although the target leaves nodes to the CPU."),
]
OUTPUT = [
    _flag(
        "-o --output",
        "Where to save: a file, or a folder if it ends in / or there are several models. "
        "[default: MODEL.rewritten.onnx]",
        type=click.Path(readable=False),
        metavar="PATH",
    ),
    _switch("--keep-failed", "Save the model even if the gate fails."),
    _switch("--dry-run", "Do everything but save the model."),
]
INPUTS = [
    _path(
        "--inputs",
        "Your samples: .txt, .jsonl, a folder of images, arrays (.npz, .npy, .json, or a folder of them), "
        "or FILE.py with samples(). [default: generated]",
    ),
    _path("--tokenizer", "The tokenizer.json for text. [default: beside the model, or one folder up]"),
    _path("--preprocessor", "The preprocessor_config.json for images. [default: likewise]"),
    _flag("--dim dims", "The size of a named dimension.", type=Assignment("NAME=N", int)),
    _flag("--shape shapes", "The shape of an input.", type=Assignment("INPUT=1x3x224x224", values.shape)),
    _flag(
        "--range ranges",
        "The values of an input, both ends included.",
        type=Assignment("INPUT=LO:HI", values.interval),
    ),
    _flag("--samples", "How many samples to run. [default: 4, or all of --inputs]", type=int, metavar="N"),
    _flag("--seed", "The seed of generated inputs. [default: 0]", type=int, metavar="N"),
    _path("--save-inputs", "Save the samples for --inputs, as a .npz file or else as a folder."),
]
RUNNING = [
    _flag(
        "--device",
        f"One of {', '.join(DEVICES)}. [default: auto]",
        metavar="NAME",
        shell_complete=completing(lambda: DEVICES),
    ),
    _flag("--provider", "Any other onnxruntime execution provider.", metavar="NAME"),
    _flag(
        "--provider-option provider_options",
        "An option for the provider or the target.",
        type=Setting("KEY=VALUE"),
    ),
    _flag("--threads", "Threads for each op. [default: onnxruntime's]", type=int, metavar="N"),
    _flag(
        "--opt-level",
        f"onnxruntime's graph optimisation: {', '.join(OPT_LEVELS)}. [default: all]",
        metavar="LEVEL",
        shell_complete=completing(lambda: OPT_LEVELS),
    ),
    _flag(
        "--timeout", "Give up on a load or a run of a model that takes longer.", type=float, metavar="SECONDS"
    ),
    _flag("--latency/--no-latency", "Time the models, or measure only drift.", default=True),
]
VERIFYING = [
    _flag("--verify/--no-verify", "Run the models, or save the rewrite unchecked.", default=True),
]
TRACING = [
    _switch("--trace", "Name the site or the node that is to blame for the drift."),
    _path(
        "--save-repro", "Trace, and save the smallest model that shows a runtime's fault, with its inputs."
    ),
]
GATE = [
    _limit("--max-abs", "Fail if any element drifts by more."),
    _limit("--max-rel-l2", "Fail if relative L2 drift is larger."),
    _limit("--min-cosine", "Fail if cosine similarity is smaller."),
    _limit("--min-top1", "Fail if top-1 agreement, from 0 to 1, is smaller."),
    _limit("--max-kl", "Fail if the mean KL divergence of the softmax is larger."),
    _limit("--min-recall", "Fail if embeddings keep a smaller share of their ten nearest neighbours."),
    _limit("--max-score-drop", "Fail if accuracy on the labels, or the mean --score, falls by more."),
    _flag("--score", "A file with score(outputs, sample). Higher is better.", type=PATH, metavar="FILE.py"),
    _flag(
        "--max-slowdown",
        "Fail if latency is surely above RATIO times the original.",
        type=float,
        metavar="RATIO",
    ),
    _flag(
        "--max-size-change",
        "Let a size that depends on the data change by this share.",
        type=float,
        metavar="RATIO",
    ),
    _switch("--per-sample", "Hold each sample to the drift limits, and not only all together."),
    _flag(
        "--class-axis",
        "The axis of classes. [default: the last; for images, the worse of that and 1]",
        type=Assignment("[OUTPUT=]N", int, needs_name=False),
    ),
]
DOCUMENTS = [
    _path("--json", "Write the report as JSON. `-` is stdout."),
    _path("--markdown", "Write it as Markdown, for a pull request or a job summary."),
]
REPORTS = [
    *DOCUMENTS,
    _path("--html", "Write it as one HTML file, with plots."),
    _path("--junit", "Write it as JUnit XML."),
    _switch("-q --quiet", "Print only failures, and what was asked for but not done."),
    _switch("-v --verbose", "Print every site, output and kernel."),
]
CONFIGURATION = [_path("--config", "A TOML file of options. [default: [tool.act-rewrite] in pyproject.toml]")]

# Of two flags that exclude each other, the later in this list may displace the earlier.
IN_RISING_PRECEDENCE = [
    *SELECTION,
    *PORTING,
    *TARGET,
    *OUTPUT,
    *INPUTS,
    *RUNNING,
    *VERIFYING,
    *TRACING,
    *GATE,
    *REPORTS,
]

_COMMON = ("gelu", "target", "avoid", "auto", "inputs", "max_rel_l2", "output")


def _common_first(groups: dict[str, list[click.Option]]) -> dict[str, list[click.Option]]:
    by_name = {each.name: each for options in groups.values() for each in options}
    rest = {
        title: [each for each in options if each.name not in _COMMON] for title, options in groups.items()
    }
    return {"Common": [by_name[name] for name in _COMMON if name in by_name], **rest}


_MEASURING = {"Your data": INPUTS, "Limits": GATE, "Finding the culprit": TRACING, "Reports": REPORTS}

REWRITE = _common_first(
    {
        "Getting onto a runtime": TARGET + PORTING,
        "Choosing forms": SELECTION,
        **_MEASURING,
        "Saving": OUTPUT,
        "Running": RUNNING + VERIFYING,
        "Configuration": CONFIGURATION,
    }
)
COMPARE = _common_first({"Target": TARGET, **_MEASURING, "Running": RUNNING, "Configuration": CONFIGURATION})
INSPECT = {
    "Target": TARGET[:1] + [each for each in RUNNING if each.name in ("provider_options", "timeout")],
    "Inputs, for a target that is run": [each for each in INPUTS if each.name != "save_inputs"],
    "Reports": REPORTS,
}
