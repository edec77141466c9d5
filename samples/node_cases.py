"""ONNX's own node tests, and whether a rewritten one still gives their published outputs."""

import os
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.reference import ReferenceEvaluator

from act_rewrite.model.opsets import RANDOM

Judgement = Literal["right", "wrong", "invalid", "does not run"]


@cache
def cases() -> list[TestCase]:
    """Without the expansions of function bodies, and those that draw random numbers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases()
    own = (each for each in every if "_expanded" not in each.name)
    return [
        each
        for each in own
        if op_of(each) not in RANDOM - {"Dropout"} and "training_dropout" not in each.name
    ]


def op_of(case: TestCase) -> str:
    return str(case.model.graph.node[0].op_type)


def opset_of(case: TestCase) -> int:
    return next((each.version for each in case.model.opset_import if not each.domain), 0)


def judge(case: TestCase, model: ModelProto) -> Judgement:
    """By onnxruntime, which knows what each opset means, or where that has no kernel by ONNX's evaluator."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return "invalid"
    inputs, expected = (list(map(_array, each)) for each in case.data_sets[0])
    feed = dict(zip((each.name for each in model.graph.input), inputs, strict=False))
    for actual in _runs(model, feed):
        return "right" if _same(actual, expected, case) else "wrong"
    return "does not run"


def _runs(model: ModelProto, feed: dict[str, Any]) -> Iterator[Any]:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    runtimes = (
        lambda: onnxruntime.InferenceSession(model.SerializeToString(), settings),
        lambda: ReferenceEvaluator(model),
    )
    for load in runtimes:
        try:
            with np.errstate(all="ignore"):
                outputs = load().run(None, feed)
        except Exception:
            continue
        yield outputs


def _array(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _same(actual: Any, expected: Any, case: TestCase) -> bool:
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            _same(*pair, case) for pair in zip(actual, expected, strict=True)
        )
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or expected.dtype.kind in "iubOU":
        return bool(np.array_equal(actual, expected))
    if actual.dtype == np.uint8 and expected.itemsize == 1:
        actual = actual.view(expected.dtype)  # onnxruntime gives float8 as bytes
    # The published 16-bit outputs were rounded after each step, and a lowering may round less often.
    slack = {"float16": 2e-3, "bfloat16": 2e-2}.get(expected.dtype.name, 0)
    largest = np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max(initial=0.5)
    rtol, atol = max(case.rtol, slack), max(case.atol, slack, 2e-6 * largest)
    return bool(np.allclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True))
