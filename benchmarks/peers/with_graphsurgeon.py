"""The script that people write today: FastGelu, or the GELU with Pow, becomes x * sigmoid(1.702 x)."""

import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs

graph = gs.import_onnx(onnx.load(sys.argv[1]))
slope = gs.Constant("slope", np.array(1.702, np.float32))
sites = [node for node in graph.nodes if node.op in ("FastGelu", "Pow")]
for node in sites:
    x, last = node.inputs[0], node
    if node.op == "Pow":
        for _ in range(6):  # Mul, Add, Mul, Tanh, Add, Mul
            last = last.o()
    elif len(node.inputs) > 1:
        (x,) = graph.layer(op="Add", inputs=list(node.inputs), outputs=["biased"])
    result = last.outputs.pop()
    (scaled,) = graph.layer(op="Mul", inputs=[x, slope], outputs=["scaled"])
    (gate,) = graph.layer(op="Sigmoid", inputs=[scaled], outputs=["gate"])
    graph.layer(op="Mul", inputs=[x, gate], outputs=[result])
assert len(sites) == 6
onnx.save(gs.export_onnx(graph.cleanup().toposort()), sys.argv[2])
