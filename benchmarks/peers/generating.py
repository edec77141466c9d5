"""Generate with SmolLM2 in three runtimes, and count the tokens that equal the original's.

python -m benchmarks.peers.generating ORIGINAL LOWERED
"""

import sys
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import onnxruntime
import tract

from benchmarks.harness import row

_PROMPT = [504, 3575, 282, 4649, 314]
_TOKENS = 20

Step = Callable[[list[Any]], Any]


def greedy(step: Step) -> list[int]:
    tokens, caches = list(_PROMPT), [np.zeros((1, 3, 0, 64), np.float32)] * 60
    for _ in range(_TOKENS):
        ids, mask = np.array([tokens[caches[0].shape[2] :]]), np.ones((1, len(tokens)), np.int64)
        logits, *caches = step([ids, mask, *caches])
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(_PROMPT) :]


def main(original: str, lowered: str) -> None:
    before, after = onnxruntime.InferenceSession(original), onnxruntime.InferenceSession(lowered)
    inputs, outputs = ([each.name for each in side] for side in (before.get_inputs(), before.get_outputs()))
    net = cv2.dnn.readNetFromONNX(lowered)

    def in_opencv(arrays: list[Any]) -> Any:
        for name, array in zip(inputs, arrays, strict=True):
            net.setInput(array, name)
        return net.forward(outputs)

    def in_tract(arrays: list[Any]) -> Any:
        model = tract.onnx().load(lowered)
        for index, each in enumerate(arrays):
            model.set_input_fact(
                index, ",".join([*map(str, each.shape), f"{each.dtype.kind}{8 * each.itemsize}"])
            )
        return [each.to_numpy() for each in model.into_model().into_runnable().run(arrays)]

    def in_session(session: Any) -> Step:
        return lambda arrays: session.run(None, dict(zip(inputs, arrays, strict=True)))

    expected = np.array(greedy(in_session(before)))
    for name, step in (("onnxruntime", in_session(after)), ("OpenCV", in_opencv), ("tract", in_tract)):
        row(name, f"{np.sum(expected == greedy(step))} of {_TOKENS}")


if __name__ == "__main__":
    main(*sys.argv[1:])
