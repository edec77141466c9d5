"""Time and peak memory of whole commands, beside the tools that people use today.

python -m benchmarks.size
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import ROOT, Command, contest, cost, empty, header, model, row, tool


def main(scratch: Path) -> None:
    out = scratch / "out.onnx"
    reset = partial(empty, scratch)

    def ours(path: Path, *options: str) -> list[Command]:
        return [[tool("act-rewrite"), path, "--gelu=sigmoid", "--device=cpu", "-q", "-o", out, *options]]

    def script(library: str, path: Path) -> list[Command]:
        return [[sys.executable, "-m", f"benchmarks.peers.with_{library}", path, out]]

    header("Work", "act-rewrite", "Peer", "Its cost", "Its time / ours", "Its memory / ours")
    path = model("distilgpt2")
    libraries = ("graphsurgeon", "onnxscript")
    us, *peers = contest([ours(path, "--no-verify"), *(script(each, path) for each in libraries)], reset)
    for name, peer in zip(libraries, peers, strict=True):
        ratios = (f"{theirs / our:.1f}" for theirs, our in zip(peer, us, strict=True))
        row("`--no-verify`, distilgpt2, 482 MB embedded", us, f"{name} script", peer, *ratios)

    path = model("minilm-fastgelu")
    polygraphy, feed, results = (
        [tool("polygraphy"), "run", "--onnxrt"],
        scratch / "i.json",
        scratch / "o.json",
    )
    two_runs = [
        [*polygraphy, path, "--save-inputs", feed, "--save-outputs", results],
        [*polygraphy, out, "--load-inputs", feed, "--load-outputs", results, "--atol", "1"],
    ]
    us, peer = contest([ours(path, "--no-latency"), script("graphsurgeon", path) + two_runs], reset)
    ratios = (f"{theirs / our:.1f}" for theirs, our in zip(peer, us, strict=True))
    row("`--no-latency`, MiniLM with FastGelu", us, "graphsurgeon script, Polygraphy twice", peer, *ratios)

    path = model("external-5gb")
    files = [path, path.with_suffix(".data")]
    copy = [["cp", *files, scratch], ["sync", *(scratch / each.name for each in files)]]
    us, peer = contest([ours(path, "--no-verify"), copy], reset, 3)
    row(
        "`--no-verify`, 5 GB external",
        us,
        "`cp`, then `sync`",
        f"{peer.seconds:.2f} s",
        f"{peer.seconds / us.seconds:.1f}",
        "",
    )

    header("Work", "act-rewrite")
    reset()
    row("`--no-latency`, 5 GB external", cost(*ours(path, "--no-latency")))
    counts = (1, 1000, 10_000)
    chains = contest([ours(model(f"chain-{sites}"), "--no-verify") for sites in counts], reset)
    for sites, each in zip(counts, chains, strict=True):
        row(f"`--no-verify`, a chain of {sites:,} GELU{'s' * (sites > 1)}", each)


if __name__ == "__main__":
    (ROOT / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as folder:  # on a real disk, which /tmp may not be
        main(Path(folder))
