"""The memory that ten thousand samples need, against that of ten.

python -m benchmarks.data
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, cost, header, model, row, tool

MANY = 10_000

# In a process of its own, since a child's peak memory starts from its parent's.
MAKE = f"""
import json, sys
from pathlib import Path
import numpy as np
from PIL import Image
from samples.real_exports import fetch
from samples.real_models import TEXTS

folder, random = Path(sys.argv[1]), np.random.default_rng(0)
for number in range({MANY}):
    file = folder / "images" / str(number % 2) / f"{{number}}.jpg"
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 256, (24, 96, 3), np.uint8)).save(file)
settings = {{"size": {{"height": 48, "width": 192}}, "image_mean": 0.5, "image_std": 0.5}}
(folder / "preprocessor_config.json").write_text(json.dumps(settings))
words = TEXTS.read_text().split()
(folder / "lines.txt").write_text("\\n".join(" ".join(random.choice(words, 8)) for _ in range({MANY})))
print(fetch("minilm") / "onnx" / "model.onnx")
"""


def main(scratch: Path) -> None:
    printed = subprocess.check_output([sys.executable, "-c", MAKE, scratch], cwd=ROOT, text=True)
    minilm = printed.splitlines()[-1]
    images = ["--inputs", scratch / "images", "--preprocessor", scratch, "--max-kl=1"]
    lines = ["--inputs", scratch / "lines.txt", "--min-recall=0.9"]
    jobs = {
        "PP-OCR classifier on images, `--max-kl`": (
            10,
            [model("ocr-classifier"), "--set=hardswish=hardsigmoid", *images],
        ),
        "MiniLM on lines, `--min-recall`": (20, [minilm, "--gelu=tanh", *lines]),
    }
    header("Work", "A few samples", f"{MANY:,}", "Memory, many / few")
    for title, (few, arguments) in jobs.items():
        command = [tool("act-rewrite"), *arguments, "--no-latency", "--dry-run", "-q"]
        little, much = cost([*command, f"--samples={few}"]), cost(command)
        row(title, f"{few}: {little}", much, f"{much.megabytes / little.megabytes:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
