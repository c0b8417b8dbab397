"""Layers that have no rule, each with the reason. A refusal names these before anything else."""

_REASONS = {
    "scaled_dot_product_attention multi_head_attention_forward": (
        "is attention, whose limit with finitely many heads is random, since the weights of its "
        "softmax do not average out."
    ),
    """lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""": (
        "is recurrent: it uses the same weights at every step, and the rules need each use of "
        "weights to be independent."
    ),
    """max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices amax amin""": (
        "is max pooling, whose kernel depends on more than the covariances of pairs. Use average "
        "pooling or a strided convolution for an exact limit."
    ),
}
OBSTACLES = {name: reason for names, reason in _REASONS.items() for name in names.split()}
