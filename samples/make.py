"""Make the sample models in this folder. Their weights are seeded noise.

python -m samples.make
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

FOLDER = Path(__file__).parent


def transformer() -> onnx.ModelProto:
    """Two encoder layers as onnxruntime's optimiser leaves them: each has a FastGelu with a bias."""
    nodes = """
        h0 = Gather(embedding, input_ids)
        mask = Cast<to = 1>(attention_mask)
        padding = Sub(one, mask)
        penalty = Mul(padding, very_low)
        mask_bias = Unsqueeze(penalty, query_axis)"""
    weights = {"embedding": (256, 32), "head": (32, 10)}
    for n in range(2):
        nodes += f"""
        q{n} = MatMul(h{n}, wq{n})
        k{n} = MatMul(h{n}, wk{n})
        v{n} = MatMul(h{n}, wv{n})
        keys{n} = Transpose<perm = [0, 2, 1]>(k{n})
        scores{n} = MatMul(q{n}, keys{n})
        masked{n} = Add(scores{n}, mask_bias)
        attention{n} = Softmax(masked{n})
        context{n} = MatMul(attention{n}, v{n})
        attended{n} = Add(h{n}, context{n})
        normed{n} = LayerNormalization(attended{n}, gain)
        wide{n} = MatMul(normed{n}, up{n})
        ["layer.{n}/gelu"] activated{n} = com.microsoft.FastGelu(wide{n}, bias{n})
        narrow{n} = MatMul(activated{n}, down{n})
        mixed{n} = Add(normed{n}, narrow{n})
        h{n + 1} = LayerNormalization(mixed{n}, gain)"""
        weights |= {f"w{part}{n}": (32, 32) for part in "qkv"}
        weights |= {f"up{n}": (32, 128), f"bias{n}": (128,), f"down{n}": (128, 32)}
    text = f"""
        <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        transformer (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
            => (float[batch, sequence, 10] logits)
        <float one = {{1}}, float very_low = {{-10000}}, int64[1] query_axis = {{1}},
         float[32] gain = {{{", ".join(["1"] * 32)}}}>
        {{ {nodes} logits = MatMul(h2, head) }}"""
    return _with_weights(text, weights, fan_in=lambda shape: shape[0] if shape[0] != 256 else 1)


def mobilenet() -> onnx.ModelProto:
    """Convolutions with hard-swish as Paddle spells it, each followed by a learned scalar scale."""
    nodes, weights = "", {"head": (32, 10)}
    for n, (channels, kernel) in enumerate([(3, 3), (32, 1), (32, 1)]):
        nodes += f"""
        conv{n} = Conv(x{n}, w{n})
        shifted{n} = Add(conv{n}, three)
        gate{n} = Clip(shifted{n}, zero, six)
        gated{n} = Mul(conv{n}, gate{n})
        ["block.{n}/hardswish"] activated{n} = Div(gated{n}, six)
        scaled{n} = Mul(activated{n}, scale)
        x{n + 1} = Add(scaled{n}, shift)"""
        weights[f"w{n}"] = (32, channels, kernel, kernel)
    text = f"""
        <ir_version: 7, opset_import: ["": 12]>
        mobilenet (float[batch, 3, 64, 64] x0) => (float[batch, 10] scores)
        <float zero = {{0}}, float three = {{3}}, float six = {{6}},
         float scale = {{1.5}}, float shift = {{0.1}}>
        {{ {nodes} pooled = GlobalAveragePool(x3)
           features = Flatten(pooled) scores = MatMul(features, head) }}"""
    return _with_weights(text, weights, fan_in=lambda shape: int(np.prod(shape[1:])))


def fused() -> onnx.ModelProto:
    """A small network as onnxruntime saves it after optimising, which other runtimes refuse."""
    text = """
        <ir_version: 7, opset_import: ["": 13, "com.microsoft": 1]>
        fused (float[1, 3, 32, 32] image) => (float[1, 10] scores) {
            [stem] a = com.microsoft.FusedConv<activation = "LeakyRelu", activation_params = [0.1]>(image, w0)
            [body] b = com.microsoft.FusedConv<activation = "Clip", activation_params = [0.0, 6.0]>(a, w1)
            [swish] c = com.microsoft.QuickGelu<alpha = 1.0>(b)
            pooled = GlobalAveragePool(c)
            features = Flatten(pooled)
            [head] scores = com.microsoft.FusedGemm<activation = "Sigmoid", transB = 1>(features, w2, b2)
        }"""
    weights = {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w2": (10, 16), "b2": (10,)}
    return _with_weights(text, weights, fan_in=lambda shape: int(np.prod(shape[1:])))


def _with_weights(
    text: str, shapes: dict[str, tuple[int, ...]], fan_in: Callable[[tuple[int, ...]], int]
) -> onnx.ModelProto:
    model, random = parser.parse_model(text), np.random.RandomState(0)  # whose stream never changes
    for name, shape in shapes.items():
        values = random.standard_normal(shape) / np.sqrt(fan_in(shape))
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model


MAKERS = (transformer, mobilenet, fused)

if __name__ == "__main__":
    for make in MAKERS:
        onnx.save(make(), FOLDER / f"{make.__name__}.onnx")
