"""ONNX's node tests taken down an opset, by `--opset` and by onnx.version_converter.

python -m benchmarks.opsets
"""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
from onnx import ModelProto, version_converter

import act_rewrite
from benchmarks.harness import header, row
from samples.node_cases import cases, judge, opset_of

_OUTCOMES = ("right", "refused", "wrong", "invalid", "does not run")


def by_act_rewrite(model: ModelProto, opset: int) -> ModelProto | None:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        output = act_rewrite.rewrite(path, act_rewrite.Options(opset=opset, verify=False)).output
        return onnx.load(output) if output else None


def by_the_converter(model: ModelProto, opset: int) -> ModelProto | None:
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None


def main() -> None:
    header("To opset", "Tests", "By", *(each.capitalize() for each in _OUTCOMES))
    for opset in (17, 13, 11):
        newer = [each for each in cases() if opset_of(each) > opset]
        for name, convert in (("act-rewrite", by_act_rewrite), ("the converter", by_the_converter)):
            converted = ((each, convert(each.model, opset)) for each in newer)
            counts = Counter(judge(case, model) if model else "refused" for case, model in converted)
            row(opset, f"{len(newer):,}", name, *(f"{counts[each]:,}" for each in _OUTCOMES))


if __name__ == "__main__":
    main()
