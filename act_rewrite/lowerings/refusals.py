"""Why an op has no lowering, and what its owner can do about that."""

from act_rewrite.builder import Refusal
from act_rewrite.expr.tree import bare
from act_rewrite.lowerings.attention import shared_buffer
from act_rewrite.model.opsets import CONTRIB, first_opset

_GENERATES = {"BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"}
_ROUTES_TO_EXPERTS = {"MoE", "QMoE", "MoEPacked", "ShardedMoE"}
_WRITES_IN_PLACE = {"DecoderMaskedMultiHeadAttention", "DecoderMaskedSelfAttention", "PagedAttention"}
_LAYOUT_DOMAINS = ("com.microsoft.nchwc.", "com.ms.internal.nhwc.")


def why_not(op: str, opset: int) -> Refusal:
    name = bare(op)
    if op.startswith(_LAYOUT_DOMAINS):
        return Refusal(
            "its tensors are laid out for the machine that optimised the model",
            "Start from the model before that, or save it again at ORT_ENABLE_EXTENDED.",
        )
    if op.startswith(f"{CONTRIB}."):
        if name in _GENERATES:
            return Refusal(
                "it runs the whole loop of generation",
                "Export the encoder and the decoder by themselves, and run the loop in your application.",
            )
        if name in _ROUTES_TO_EXPERTS:
            return Refusal(
                "it sends each token to a few experts, and standard ops would run them all",
                "Export the model with its experts as separate layers.",
            )
        if name in _WRITES_IN_PLACE:
            return shared_buffer()
    if first := first_opset(op):
        return Refusal(
            f"it is standard from opset {first}, and the model has {opset}",
            f"Pass --opset {first} or later.",
        )
    return Refusal("act-rewrite has no lowering for this op", "Export the model without it.")
