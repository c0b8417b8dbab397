"""Each rule against the empirical kernels of real draws."""

import functools
import math
import statistics
from dataclasses import replace

import pytest
import torch

from nnrmt import empirical_ck, empirical_ntk
from nnrmt.theory.limits import Limit, propagation
from nnrmt.theory.limits.calls import COMPOSITES
from nnrmt.theory.limits.graph import SecondMoments
from nnrmt.theory.limits.layers import convolutions
from nnrmt.theory.limits.layers.arithmetic import Product, Shift, Sum
from nnrmt.theory.limits.layers.inputs import Tokens
from nnrmt.theory.limits.layers.linear import Weights
from nnrmt.theory.limits.layers.mixing import Mixing
from nnrmt.theory.limits.layers.normalisation import rms_norm
from nnrmt.theory.limits.layers.pooling import Concatenation, Patches, Pooling
from tests.theory.limits.zoo import CASES

NARROW, WIDE, DRAWS = 8, 200, 10
# The noise that scales a whole kernel has one direction, so this is a t statistic at the worst.
MOST_STANDARD_ERRORS = 4


@functools.cache
def measured(name, width):
    """Some networks, and their kernels by name, (draws, n, n)."""
    build, x, layer = CASES[name]
    torch.manual_seed(width)
    models = [build(width) for _ in range(DRAWS)]
    return models, {
        "ck": torch.stack([empirical_ck(model, x, layer=layer) for model in models]).double(),
        "ntk": torch.stack([empirical_ntk(model, x) for model in models]).double(),
    }


def errors(name, width):
    """The errors of the draws' CKs and NTKs, relative to the size of the limit."""
    (_, x, layer), ((first, *others), kernels) = CASES[name], measured(name, width)
    limits = Limit(first, x, layer=layer, kernels=["ck", "ntk"], draws=others).square()
    return [(kernels[kind] - limit) / limit.norm() for kind, limit in limits.items()]


true_errors = functools.cache(errors)


def standard_errors(error):
    return math.sqrt(DRAWS) * float(error.mean(0).norm() / error.std(0).norm())


def falls(name):
    pairs = zip(true_errors(name, NARROW), true_errors(name, WIDE), strict=True)
    return [float(narrow.norm() / wide.norm()) for narrow, wide in pairs]


@pytest.mark.parametrize("name", CASES)
def test_draws_close_on_the_limit(name):
    assert max(map(standard_errors, true_errors(name, WIDE))) < MOST_STANDARD_ERRORS
    assert min(falls(name)) > 1.6  # a third of √(WIDE/NARROW), which ten draws fix no better


def test_the_error_falls_like_the_root_of_the_width():
    typical = statistics.median(fall for name in CASES for fall in falls(name))
    assert math.log(typical, WIDE / NARROW) == pytest.approx(0.5, abs=0.07)


def without(kind, **attributes):
    """The rule, made to work with other values of some attributes."""

    def affine(self):
        vars(self).update(attributes)
        return right(self)

    right = kind.affine
    return kind, "affine", affine


def uncorrelated_sum(self, tile, known, inputs):
    first, second = inputs
    return SecondMoments(first.c + second.c, first.t + second.t)


def one_sided_product(self, tile, known, inputs):
    first, second = inputs
    return SecondMoments(first.c * second.c, first.t * second.c)


def equal_positions_only(self, p, q):
    return self.index[p], self.index[q], self.weights[p]


def last_part_only(self, tile, known, inputs):
    return inputs[-1]


def no_padding_index(self, tile, known, inputs):
    left, right = tile.sides(known.data[self][:, :, 0])
    return SecondMoments((left == right).double() / self.vocabulary)


def ignoring_the_padding(self, p, q):
    shares = (self.weights[p] > 0).double()
    return self.index[p], self.index[q], shares / shares.sum(1, keepdim=True)


def uncentred(input, shape, weight=None, bias=None, eps=1e-5):
    return rms_norm(input, shape, weight, eps) + bias


def without_the_fixed_matrix(self, table, known, rows, right=Mixing.mix):
    return right(self, table, known, rows) if self.given else table


def transposed_matrices(self, table, known, rows, right=Mixing.mix):
    data = {leaf: known.data[leaf].transpose(0, 2) for _, leaf in self.given}
    return right(self, table, replace(known, data=data), rows)


def every_tap_meets_an_input(self, p, q):
    return self.index[p], self.index[q], self.weights.amax(0).expand(len(p), -1)


def reversed_edges(matrix, columns, device):
    return torch.from_numpy(matrix.toarray()).T


def every_channel_as_fan_in(call, kind, node, use, law, fan_in, width, right=convolutions.layer_of):
    return right(call, kind, node, use, law, call.args[0].shape[1] * use.tensor.shape[2], width)


def first_group_only(call, input, whole, groups, right=convolutions._groups):
    return right(call, input, whole, groups)[:1]


def one_gate_for_itself(input, dim=-1):
    values = input.chunk(2, dim)[0]
    return values * values.sigmoid()


WRONG = [
    ("a_different_activation_in_each_layer", *without(Weights, gain=1.5)),
    ("a_hidden_layer_and_frozen_weights", *without(Weights, rate=WIDE)),
    ("the_built_in_mlp", *without(Shift, variance=1.0)),
    ("a_formula_and_a_constant_bias", *without(Shift, offset=0.0)),
    ("residual_sums", Sum, "moments", uncorrelated_sum),
    ("a_gate", Product, "moments", one_sided_product),
    ("concatenation", Concatenation, "moments", last_part_only),
    ("norms_before_and_after_activations", COMPOSITES, "layer_norm", uncentred),
    ("stride_dilation_and_zero_padding", Patches, "old_pairs", ignoring_the_padding),
    ("circular_padding_and_global_pooling", Pooling, "old_pairs", equal_positions_only),
    ("embeddings_and_a_masked_mean", Tokens, "moments", no_padding_index),
    ("embeddings_and_a_masked_mean", *without(Shift, classes=None)),
    ("graphs_with_a_fixed_matrix_and_their_own", Mixing, "mix", without_the_fixed_matrix),
    ("graphs_with_a_fixed_matrix_and_their_own", Mixing, "mix", transposed_matrices),
    ("the_nodes_of_one_graph", propagation, "_tensor", reversed_edges),
    ("grouped_convolutions", convolutions, "_groups", first_group_only),
    ("a_depthwise_convolution_and_a_gate", convolutions, "layer_of", every_channel_as_fan_in),
    ("transposed_convolutions", Patches, "old_pairs", every_tap_meets_an_input),
    ("slices_of_one_layer_and_of_one_weight", COMPOSITES, "glu", one_gate_for_itself),
]


@pytest.mark.parametrize(("name", "owner", "key", "rule"), WRONG, ids=[row[0] for row in WRONG])
def test_a_wrong_rule_fails(name, owner, key, rule, monkeypatch):
    (monkeypatch.setitem if isinstance(owner, dict) else monkeypatch.setattr)(owner, key, rule)
    assert max(map(standard_errors, errors(name, WIDE))) > MOST_STANDARD_ERRORS
