"""How often the latency verdict is right, with default options.

python -m benchmarks.verdicts
"""

import statistics
import time
from collections import Counter

import act_rewrite
from benchmarks.harness import ROOT, header, model, row

COMPARISONS = 20


def main() -> None:
    small = ROOT / "samples" / "transformer.onnx"
    pairs = {
        "MiniLM against itself": (model("minilm"), model("minilm")),
        "`samples/transformer.onnx` against itself": (small, small),
        "10 equal layers against 11": (model("layers-10"), model("layers-11")),
    }
    header("Comparison", "faster", "same", "slower", "Ratios", "Seconds for each")
    for name, pair in pairs.items():
        start = time.perf_counter()
        results = (
            act_rewrite.compare(*pair, act_rewrite.CompareOptions(device="cpu")) for _ in range(COMPARISONS)
        )
        latencies = [each.latency for each in results if each.latency]
        verdicts, ratios = Counter(each.verdict for each in latencies), [each.ratio for each in latencies]
        row(
            name,
            *(verdicts[each] for each in ("faster", "same", "slower")),
            f"{min(ratios):.3f} to {max(ratios):.3f}, median {statistics.median(ratios):.3f}",
            f"{(time.perf_counter() - start) / COMPARISONS:.1f}",
        )


if __name__ == "__main__":
    main()
