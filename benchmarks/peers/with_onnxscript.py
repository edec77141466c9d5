"""The same rewrite of the GELU with Pow, as an onnxscript rule."""

import math
import sys
from typing import Any

import onnx
import onnx_ir
from onnxscript import rewriter


def gelu(op: Any, x: Any) -> Any:
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


def sigmoid_gelu(op: Any, x: Any) -> Any:
    return op.Mul(x, op.Sigmoid(op.Mul(x, op.Constant(value=onnx_ir.tensor(1.702)))))


model = rewriter.rewrite(onnx.load(sys.argv[1]), [rewriter.pattern.RewriteRule(gelu, sigmoid_gelu)])
assert sum(node.op_type == "Sigmoid" for node in model.graph.node) == 6
onnx.save(model, sys.argv[2])
