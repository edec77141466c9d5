"""What --auto gains on one thread, beside onnxsim and onnxslim. `compare` times all three alike.

python -m benchmarks.auto
"""

import statistics
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import act_rewrite
from benchmarks.harness import header, model, row, tool
from samples.real_models import page_of_text


def speed_up(original: Path, other: Path, options: act_rewrite.CompareOptions) -> str:
    results = [act_rewrite.compare(original, other, options) for _ in range(3)]
    return f"{1 / statistics.median(each.latency.ratio for each in results if each.latency):.2f}"


def main(scratch: Path) -> None:
    def pages(height: int, width: int) -> Path:
        (folder := scratch / f"{height}x{width}").mkdir()
        for line in range(4):
            np.save(folder / f"{line}.npy", page_of_text(height, width, line))
        return folder

    common = act_rewrite.Options(device="cpu", threads=1)
    jobs = {
        "PP-OCR classifier, 1x3x48x192": ("ocr-classifier", replace(common, inputs=pages(48, 192))),
        "PP-OCR detector, 1x3x320x320": ("ocr-detector", replace(common, inputs=pages(320, 320))),
        "Magika, 4x2048": ("magika", replace(common, shapes={"bytes": (4, 2048)})),
        "MiniLM, 2x64": ("minilm", common),
    }
    header("Model, input", "`--auto` chose", "Search", "Relative L2", "Speed-up", "onnxsim", "onnxslim")
    for title, (name, options) in jobs.items():
        path, outputs = model(name), [scratch / f"{each}.onnx" for each in ("ours", "onnxsim", "onnxslim")]
        result = act_rewrite.rewrite(path, replace(options, auto=True, output=outputs[0]))
        assert result.search and result.drift and result.verdict == "pass"
        for output in outputs[1:]:
            subprocess.run([tool(output.stem), path, output], check=True, capture_output=True)
        row(
            title,
            next(each.label for each in result.search.candidates if each.chosen),
            f"{result.search.seconds:.0f} s",
            f"{max(each.rel_l2 or 0 for each in result.drift.outputs):.0e}",
            *(speed_up(path, output, options) for output in outputs),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
