"""What `--avoid contrib` costs, and how its result runs beside the original.

python -m benchmarks.lowering
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import ROOT, Command, contest, empty, header, model, row, tool

_ONE_TOKEN = ("--dim=batch_size=1", "--dim=sequence_length=1", "--dim=past_sequence_length=128")
_MODELS = {
    "MiniLM, fully optimised": ("minilm-biasgelu", ()),
    "The same in float16": ("minilm-float16", ()),
    "MiniLM, saved by a session": ("minilm-saved", ()),
    "ResNet-50, int8": ("resnet-int8", ()),
    "SmolLM2, one token after 128": ("smollm2-fp32", _ONE_TOKEN),
    "The same in 4 bits": ("smollm2-int4", _ONE_TOKEN),
}


def main(scratch: Path) -> None:
    out = scratch / "out.onnx"
    reset = partial(empty, scratch)

    def lowering(path: Path, *options: str) -> Command:
        return [tool("act-rewrite"), path, "--avoid=contrib", "-q", "-o", out, *options]

    header("Model", "Nodes lowered", "Relative L2", "Time, lowered / original", "99% interval")
    for title, (name, sizes) in _MODELS.items():
        command = lowering(model(name), *sizes, "--device=cpu", "--threads=1", "--json=-")
        report = json.loads(subprocess.check_output(command))
        drift, latency = report["drift"]["outputs"][0]["rel_l2"], report["latency"]
        interval = f"{latency['low']:.2f} to {latency['high']:.2f}"
        row(title, len(report["lowerings"]), f"{drift:.0e}", f"{latency['ratio']:.2f}", interval)

    header("`--no-verify`", "act-rewrite", "`cp`, then `sync`", "Seconds more")
    for title, name in (("SmolLM2", "smollm2-fp32"), ("SmolLM2 in 4 bits", "smollm2-int4")):
        files = [path := model(name), path.with_suffix(".onnx.data")]
        copy: list[Command] = [["cp", *files, scratch], ["sync", *(scratch / each.name for each in files)]]
        us, peer = contest([[lowering(path, "--no-verify")], copy], reset)
        row(title, us, f"{peer.seconds:.2f} s", f"{us.seconds - peer.seconds:.1f}")

    header("SmolLM2, lowered", "Greedy tokens that equal the original's")
    subprocess.run(lowering(path := model("smollm2-fp32"), "--no-verify"), check=True)
    subprocess.run([sys.executable, "-m", "benchmarks.peers.generating", path, out], cwd=ROOT, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as folder:
        main(Path(folder))
