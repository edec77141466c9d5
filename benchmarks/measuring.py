"""What measuring costs, beside release 0.1, which ran onnxruntime in its own process.

python -m benchmarks.measuring
"""

import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, Command, contest, header, model, row

RELEASE = "5c5b7c1"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "act_rewrite"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for source in (ROOT, Path(folder)):  # as an installation would
            compileall.compile_dir(source / "act_rewrite", quiet=1)
        output = Path(folder, "out.onnx")

        def command(source: Path, name: str, *options: str) -> Command:
            start = ["env", f"PYTHONPATH={source}", sys.executable, "-P", "-m", "act_rewrite"]
            return [*start, model(name), "--gelu=tanh", "--no-latency", "-o", output, *options]

        header("`--gelu=tanh --no-latency`", "Now", "Release 0.1", "Time, now / then", "Memory, now / then")
        for title, rounds, arguments in (
            ("MiniLM", 15, ["minilm"]),
            ("MiniLM with FastGelu", 15, ["minilm-fastgelu"]),
            ("An output of 200 MB, 2 samples", 1, ["large-output", "--samples=2"]),
            ("An output of 200 MB, 8 samples", 1, ["large-output", "--samples=8"]),
        ):
            jobs = [[command(source, *arguments)] for source in (ROOT, Path(folder))]
            now, then = contest(jobs, lambda: output.unlink(missing_ok=True), rounds)
            row(title, now, then, *(f"{ours / theirs:.2f}" for ours, theirs in zip(now, then, strict=True)))


if __name__ == "__main__":
    main()
