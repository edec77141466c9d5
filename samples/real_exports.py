"""Make exports of published models in `.cache/exports`, with the tools that people use for it.

python -m samples.real_exports [NAME...]

Optimum and onnxruntime-genai want different versions of transformers, so each has an environment of its own.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from samples.real_models import CACHE as MODELS

CACHE = MODELS.with_name("exports")

_REQUIREMENTS = {
    "optimum": ["optimum-onnx[onnxruntime]==0.1.0"],
    "genai": ["onnxruntime-genai==0.18.0", "transformers", "onnx", "onnx-ir"],
}


def python_with(tool: str) -> Path:
    folder = CACHE / f"{tool}-environment"
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        packages = ["torch==2.13.0", "onnxscript", *_REQUIREMENTS[tool]]
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        ready.touch()
    return python


def fetch(name: str) -> Path:
    if not (folder := CACHE / name).exists():
        shutil.rmtree(unfinished := folder.with_suffix(".part"), ignore_errors=True)
        unfinished.mkdir(parents=True)
        RECIPES[name](unfinished)
        unfinished.rename(folder)
    return folder


def _minilm(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(
        "Xenova/all-MiniLM-L6-v2", local_dir=folder, allow_patterns=["*.json", "onnx/model.onnx"]
    )


def _flan_t5(folder: Path) -> None:
    command = [python_with("optimum"), "-m", "optimum.commands.optimum_cli", "export", "onnx"]
    model = ["-m", "google/flan-t5-small", "--task", "text2text-generation-with-past"]
    subprocess.run([*command, *model, folder], check=True)


def _smollm2(folder: Path) -> None:
    command = [python_with("genai"), "-m", "onnxruntime_genai.models.builder", "-o", folder]
    model = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-c", MODELS / "downloads"]
    subprocess.run(
        [*command, *model, "-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"], check=True
    )


RECIPES: dict[str, Callable[[Path], None]] = {"minilm": _minilm, "flan-t5": _flan_t5, "smollm2": _smollm2}

if __name__ == "__main__":
    for wanted in sys.argv[1:] or RECIPES:
        print(fetch(wanted))
