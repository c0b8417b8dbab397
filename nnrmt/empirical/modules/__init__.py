"""Moved."""

from nnrmt.empirical.ck import empirical_ck as empirical_ck
from nnrmt.empirical.ntk import empirical_ntk as empirical_ntk
from nnrmt.empirical.ntk import empirical_ntk_by_layer as empirical_ntk_by_layer
