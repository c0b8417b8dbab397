"""Layers that have no rule, each with the reason. A refusal names these before anything else."""

from nnrmt.theory.limits.calls import PRIMITIVES, Hidden, Static, TorchCall, Unreadable

_ATTENTION = "scaled_dot_product_attention multi_head_attention_forward"
_RECURRENT = "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"


def obstacle_of(call: TorchCall) -> str | None:
    """Why the call has no rule however it is written, if that is so and it involves weights."""
    values = [call.value(tensor) for tensor in call.tensors]
    hidden = [t for t in call.tensors if isinstance(call.value(t), Hidden | Unreadable)]
    if not (hidden or any(isinstance(value, Static) and value.name for value in values)):
        return None
    is_of_scores = call.name in ("matmul", "bmm", "einsum") and sum(t.ndim > 2 for t in hidden) > 1
    if call.name in PRIMITIVES and not is_of_scores:
        return None
    if is_of_scores or call.name in _ATTENTION.split():
        return (
            f"calls {call.name} on tensors that all depend on x, as attention does. With finitely "
            "many heads the limit of attention is random, since its scores do not average out."
        )
    if call.name in _RECURRENT.split():
        return (
            "is recurrent: it uses the same weights at every step, and the rules need each use of "
            "weights to be independent."
        )
    is_reduction = call.name in ("max", "min") and len(call.results) > 1
    if is_reduction or "max_pool" in call.name or call.name in ("amax", "amin"):
        return (
            f"calls {call.name}, and the kernel of max pooling depends on more than pairs of "
            "positions. Use average pooling or a strided convolution for an exact limit."
        )
    return None
