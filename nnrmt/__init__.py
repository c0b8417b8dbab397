"""A PyTorch laboratory for the random-matrix theory of neural-network kernels.

The names below are the whole public interface; the modules behind them may move. Each loads on
first use, so that the command line can answer before torch has been imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_EXPORTS = {
    "activations": ["Activation"],
    "empirical.ck": ["empirical_ck", "layer_kernels"],
    "empirical.cka": ["cka"],
    "empirical.linearized": ["linearize"],
    "empirical.ntk": ["empirical_ntk", "empirical_ntk_by_layer"],
    "empirical.operators": ["ck_operator", "ntk_operator"],
    "empirical.mean": ["mean_kernels"],
    "empirical.monitor": ["KernelMonitor"],
    "empirical.two_layer": ["stream_kernels"],
    "empirical.weights": ["weight_spectra"],
    "errors": ["AccuracyError", "AccuracyWarning", "InputError"],
    "models": ["MLP", "TwoLayerNet"],
    "numerics.randomness": ["Entries"],
    "reporting.results": ["load_results"],
    "reporting.report": ["Report"],
    "running.api": ["run"],
    "ridge": ["KernelRegression", "ridge_path"],
    "theory.wang_zhu": ["phi0", "psi0", "ridge_limit"],
    "theory.criticality": ["criticality"],
    "theory.dynamics": ["trained_ensemble"],
    "theory.fan_wang": ["deep_ck_laws"],
    "theory.kernels": ["expected_ck", "expected_ntk"],
    "theory.laws": [
        "DeformedMarchenkoPastur",
        "DeformedSemicircle",
        "MarchenkoPastur",
        "ks_distance",
    ],
    "theory.learning_curve": ["learning_curve"],
    "theory.limits": ["limit_kernels"],
    "theory.benigni_peche": ["PenningtonWorah", "linear_equivalent", "thetas"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from nnrmt.activations import Activation as Activation
    from nnrmt.empirical.ck import empirical_ck as empirical_ck
    from nnrmt.empirical.ck import layer_kernels as layer_kernels
    from nnrmt.empirical.cka import cka as cka
    from nnrmt.empirical.linearized import linearize as linearize
    from nnrmt.empirical.mean import mean_kernels as mean_kernels
    from nnrmt.empirical.monitor import KernelMonitor as KernelMonitor
    from nnrmt.empirical.ntk import empirical_ntk as empirical_ntk
    from nnrmt.empirical.ntk import empirical_ntk_by_layer as empirical_ntk_by_layer
    from nnrmt.empirical.operators import ck_operator as ck_operator
    from nnrmt.empirical.operators import ntk_operator as ntk_operator
    from nnrmt.empirical.two_layer import stream_kernels as stream_kernels
    from nnrmt.empirical.weights import weight_spectra as weight_spectra
    from nnrmt.errors import AccuracyError as AccuracyError
    from nnrmt.errors import AccuracyWarning as AccuracyWarning
    from nnrmt.errors import InputError as InputError
    from nnrmt.models import MLP as MLP
    from nnrmt.models import TwoLayerNet as TwoLayerNet
    from nnrmt.numerics.randomness import Entries as Entries
    from nnrmt.reporting.report import Report as Report
    from nnrmt.reporting.results import load_results as load_results
    from nnrmt.ridge import KernelRegression as KernelRegression
    from nnrmt.ridge import ridge_path as ridge_path
    from nnrmt.running.api import run as run
    from nnrmt.theory.benigni_peche import PenningtonWorah as PenningtonWorah
    from nnrmt.theory.benigni_peche import linear_equivalent as linear_equivalent
    from nnrmt.theory.benigni_peche import thetas as thetas
    from nnrmt.theory.criticality import criticality as criticality
    from nnrmt.theory.dynamics import trained_ensemble as trained_ensemble
    from nnrmt.theory.fan_wang import deep_ck_laws as deep_ck_laws
    from nnrmt.theory.kernels import expected_ck as expected_ck
    from nnrmt.theory.kernels import expected_ntk as expected_ntk
    from nnrmt.theory.laws import DeformedMarchenkoPastur as DeformedMarchenkoPastur
    from nnrmt.theory.laws import DeformedSemicircle as DeformedSemicircle
    from nnrmt.theory.laws import MarchenkoPastur as MarchenkoPastur
    from nnrmt.theory.laws import ks_distance as ks_distance
    from nnrmt.theory.learning_curve import learning_curve as learning_curve
    from nnrmt.theory.limits import limit_kernels as limit_kernels
    from nnrmt.theory.wang_zhu import phi0 as phi0
    from nnrmt.theory.wang_zhu import psi0 as psi0
    from nnrmt.theory.wang_zhu import ridge_limit as ridge_limit
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'nnrmt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"nnrmt.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
