"""The table of formulas: for each quantity, which function predicts it, and for which networks.

The predictor tries a quantity's rows from the top, so a closed form stands above the general
equations that replace it where its checks fail. To add a prediction, add a row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Answer, Question, Refusal, require
from nnrmt.theory.benigni_peche import RandomLayer
from nnrmt.theory.chain import Chain
from nnrmt.theory.dynamics import Descent
from nnrmt.theory.finite_width import concentration, lambda_min, ranks, ridge, spectrum
from nnrmt.theory.finite_width.trained import TrainedNetwork
from nnrmt.theory.mean_field import Neuron
from nnrmt.theory.tracy_widom import Extreme
from nnrmt.theory.wang_zhu import TwoLayerKernel

if TYPE_CHECKING:
    from nnrmt.theory.predictor import Theory


@dataclass(frozen=True)
class Case:
    """One question at one width, with the parts of the network that a formula may ask for."""

    theory: "Theory"
    question: Question
    width: int

    def value(self, quantity: str, **changes: Any) -> Any:
        """Another quantity of the same kernel. If that is refused, so is this one."""
        question = self.question._replace(quantity=quantity, **changes)
        if isinstance(answer := self.theory.answer(question, self.width), Refusal):
            raise answer
        return answer.value

    def solve(self, function: Callable[..., Any], *more: Any, **options: Any) -> Any:
        """The value of a function of the package `finite_width`."""
        return function(self.theory.ladder, self.question.kernel, self.width, *more, **options)

    @property
    def n(self) -> int:
        return len(self.theory.x)

    @property
    def chain(self) -> Chain:
        """The network, less any hidden layers above the kernel."""
        chain, kernel = self.theory.chain(self.width), self.question.kernel
        return replace(chain, hidden=chain.hidden[: int(kernel[3:])]) if "_" in kernel else chain

    @property
    def mean(self) -> Tensor:
        return self.theory.mean(self.question.kernel, self.width)

    @property
    def eigenvalues(self) -> np.ndarray:
        """The spectrum of the infinite-width kernel."""
        return self.theory.spectrum(self.question.kernel, self.width)

    @property
    def labels(self) -> Tensor:
        assert self.question.labels is not None
        return self.question.labels

    @property
    def rank(self) -> int:
        assert self.question.rank is not None
        return self.question.rank

    @property
    def ranked(self) -> ranks.RankedKernel:
        return self.solve(ranks.ranked)

    @property
    def two_layer(self) -> TwoLayerKernel:
        return self.theory.two_layer(self.question.kernel, self.width)

    @property
    def layer(self) -> RandomLayer:
        assert self.question.rows is not None
        return RandomLayer(self.chain.hidden[0], self.question.rows)

    @property
    def descent(self) -> Descent:
        assert self.question.descent is not None
        return self.question.descent


class Formula(NamedTuple):
    """One way to answer a question. Each of its functions may raise a `Refusal`.

    Attributes:
        quantities: The names of those that it gives, with spaces between them.
        applies: Tests the structure of the network, and never the rows.
        method: The name of the method and its source, which a run records.
        checks: They test the formula's assumptions on these rows and at this width. The functions
            of `finite_width` make their own.
    """

    quantities: str
    applies: Callable[[Case], object]
    function: Callable[[Case], Any]
    method: str
    checks: Sequence[Callable[[Case], object]] = ()


def formulas_for(question: Question) -> Iterator[Formula]:
    if question.descent:
        table = OF_TRAINING if question.column == "predicted" else LIMITS_OF_TRAINING
    else:
        table = PREDICTED if question.column == "predicted" else LIMITS
    return (formula for formula in table if question.quantity in formula.quantities.split())


def height_of(question: Question, answer: Answer, widest: Answer) -> float | None:
    """Where a figure draws an answer, on a logarithmic axis, if its curve is worth smoothing."""
    value, labels = answer.value, question.labels
    if labels is not None and question.quantity in ("train_error", "test_error", "test_accuracy"):
        size = float(labels.square().mean()) + 1e-300
        if question.quantity == "train_error":
            return math.log(float(value.mean()) + 1e-12 * size) / 4
        return math.log(value.variance + size / 10)
    if isinstance(value, Extreme) and question.column == "predicted":
        if question.quantity == "lambda_min":  # whose axis is linear, and which may be 0
            return math.log(max(value.mean, 0) + 0.05 * widest.value.mean + 1e-300) / 3
        return math.log(value.mean) if value.mean > 0 else None
    return None


# The kinds of network.


def has_limit(case: Case) -> Tensor:
    """A model whose infinite-width kernels are known."""
    return case.mean


def dense_layers(case: Case) -> Chain:
    """A plain row of dense layers."""
    return case.chain


def layers_of_neurons(case: Case) -> None:
    """A row of dense layers that may have layer norms, or the CK of one pooled convolution."""
    if case.theory.dense_layers(case.width).patches:
        require(case.question.kernel == "ck", "a convolution's NTK has no formula for it")


def one_layer_of_neurons(case: Case) -> None:
    """A kernel with one such layer below it."""
    layers_of_neurons(case)
    is_first = len(case.theory.dense_layers(case.width).hidden) == 1
    require(is_first or case.question.kernel == "ck_1", "the formula is for one hidden layer")


def one_layer(case: Case) -> None:
    """A kernel with one hidden layer below it, and so a mean over independent neurons."""
    require(len(case.chain.hidden) == 1, "the formula is for one hidden layer")


def one_layers_ck(case: Case) -> None:
    """The CK of one hidden layer, which is a sample covariance."""
    one_layer(case)
    dense_ck(case)


def dense_ck(case: Case) -> None:
    """The CK of any layer in a plain row of dense layers."""
    dense_layers(case)
    require(case.question.kernel.startswith("ck"), "only the CK has a formula for it")


def deep_ck(case: Case) -> None:
    """The CK of a dense layer that has others below it."""
    dense_ck(case)
    require(len(case.chain.hidden) > 1, "the formula is for several hidden layers")


def mean_field_network(case: Case) -> Neuron:
    """One hidden layer, scaled so that its features move however wide it is."""
    return Neuron.of(case.theory.chain(case.width), case.theory.x.shape[1], case.descent)


def mean_field_kernel(case: Case) -> None:
    """The CK or the weights of a network that has a mean-field limit."""
    mean_field_network(case)
    require(case.question.kernel != "ntk", "only the CK and the weights have a formula for it")


def wang_zhu_network(case: Case) -> TwoLayerKernel:
    """One hidden layer with no biases."""
    return case.two_layer


def wang_zhu_asymptote(case: Case) -> None:
    """Wang and Zhu's network, where the question allows a limit in n and dim too."""
    require(case.question.is_asymptotic, "the question is about these very rows")
    wang_zhu_network(case)


def wang_zhu_regression(case: Case) -> None:
    """Wang and Zhu's network, with a linear target."""
    require(case.question.teacher is not None, "the labels are not linear in isotropic rows")
    wang_zhu_network(case)


def random_layer(case: Case) -> None:
    """One hidden layer with no bias, on rows with independent entries."""
    one_layers_ck(case)
    require(not case.chain.hidden[0].bias, "Benigni and Péché's theorems are for no bias")


# The checks.


def _wang_zhu_holds(case: Case) -> None:
    case.two_layer.require_assumptions()


def _noise_is_the_cks(case: Case) -> None:
    case.two_layer.require_noise_of_the_ck()


def _centring_is_near(case: Case) -> None:
    """The exact centring's laws also serve another centring whose error stays in the bulk."""
    if (centring := case.question.centring) != "exact":
        law = case.value("gaussian_centred_law", centring="exact")
        errors = eigenvalues(case.mean - case.two_layer.approximation(centring))
        errors *= math.sqrt(case.width / case.n) / np.ptp(law.support())
        require(
            np.abs(errors).max() < thresholds.CENTRING_LARGEST_ERROR
            and math.sqrt(np.mean(errors**2)) < thresholds.CENTRING_TYPICAL_ERROR,
            f"centring={centring} is too far from the kernel's mean, and the law is that of "
            "centring=exact",
        )


# The formulas that take more than a line.


def _centred_edge(case: Case) -> Extreme:
    side = -1 if case.question.quantity == "left_edge" else 1
    return case.solve(concentration.edge, side).times(math.sqrt(case.width / case.n))


def _regression(function: Callable[..., Any]) -> Callable[[Case], Any]:
    return lambda case: case.solve(function, case.question.labels, case.question.ridge)


def _forecast(case: Case) -> ridge.Forecast:
    return case.solve(ridge.test_outputs, case.labels, case.question.ridge, case.question.targets)


def _trained(function: Callable[[TrainedNetwork, Question], np.ndarray]) -> Callable[[Case], Any]:
    """A curve of the trained network. The cause of any gap in it becomes a note."""

    def curve(case: Case) -> np.ndarray:
        theory, question = case.theory, case.question
        field = theory.mean_field(mean_field_network(case), case.descent)
        width = case.chain.hidden[0].width if question.column == "predicted" else math.inf
        network = TrainedNetwork(field, width, case.chain.ck_scale)
        if np.isnan(values := function(network, question)).all():
            raise network.refusals[0]
        for cause in dict.fromkeys(refusal.cause for refusal in network.refusals):
            theory.note(f"At some steps of training, `{question.column}` is empty: {cause}.")
        return values

    return curve


def _over_norm(case: Case) -> Extreme | float:
    """`spectral_error` over ‖EK‖."""
    error, norm = case.value("spectral_error"), float(case.eigenvalues[-1])
    require(norm > 0, "the expected kernel is 0")
    return error.times(1 / norm) if isinstance(error, Extreme) else error / norm


def _diluted_alignment(case: Case) -> float:
    """The noise leaves ⟨K, yyᵀ⟩ as it is on average, and adds to ‖K‖_F."""
    norm = case.solve(spectrum.frobenius_norm)
    return case.value("alignment", column="limit") * float(case.mean.norm()) / norm


def _alignment(case: Case) -> float:
    y, kernel = case.labels, case.mean
    return float((y * (kernel @ y)).sum() / (kernel.norm() * (y.T @ y).norm()))


def _label_share(case: Case) -> float:
    y, rank, values = case.labels, case.rank, case.eigenvalues[::-1]
    require(
        rank == case.n or values[rank - 1] - values[rank] > thresholds.TIED_RANKS * values.mean(),
        "the next eigenvalue is equal, so that the top eigenvectors are not determined",
    )
    return ranks.top_share(case.theory.eigenvectors(case.question.kernel, case.width), y, rank)


def _effective_dimension(case: Case) -> float:
    values = case.eigenvalues
    values = values[values > rounding_floor(float(values[-1]), case.n)]
    return float((values / (values + case.question.ridge)).sum())


def _ridge_limit(case: Case) -> Any:
    assert case.question.ridge is not None and case.question.teacher is not None
    return case.two_layer.ridge_errors(case.question.ridge, *case.question.teacher)


_COVARIANCE = "sample covariance (Louart, Liao and Couillet, 2018)"
_EQUATIONS = "finite-width equations"
_CENTRED = "centred law at finite width"
_MOMENTS = "exact moments of one neuron"
_BY_RANK = "sample covariance by rank (Ledoit and Wolf, 2015), layer by layer"
_MEAN_FIELD = "mean-field limit (Mei, Montanari and Nguyen, 2018)"
_INFINITE = "infinite-width kernel"
_THEOREM_2_1 = "Wang and Zhu, Theorems 2.1 and 2.2"
_NEAR, _WANG_ZHU = [_centring_is_near], [_noise_is_the_cks, _wang_zhu_holds]

# fmt: off
PREDICTED = [
    # The spectrum of the kernel itself.
    Formula("law", one_layers_ck, lambda c: c.solve(spectrum.sample_covariance_law), _COVARIANCE),
    Formula("law", deep_ck, lambda c: c.ranked.law(), _BY_RANK),
    Formula("law", dense_layers, lambda c: c.solve(spectrum.general_law), _EQUATIONS),
    Formula("lambda_min", one_layer_of_neurons, lambda c: c.solve(lambda_min.closed_form),
            "left edge in closed form, with Tracy and Widom's law"),
    Formula("lambda_min", layers_of_neurons, lambda c: c.solve(lambda_min.general), _EQUATIONS),
    Formula("lambda_max", dense_ck, lambda c: c.ranked.largest(), _BY_RANK),
    Formula("eigenvalue", dense_ck, lambda c: c.ranked.eigenvalue(c.rank), _BY_RANK),
    Formula("label_share", dense_ck, lambda c: c.ranked.label_share(c.labels, c.rank), _BY_RANK),
    Formula("effective_rank", deep_ck, lambda c: c.ranked.effective_rank(), _BY_RANK),
    Formula("effective_rank", one_layer, lambda c: c.solve(spectrum.effective_rank), _MOMENTS),
    Formula("alignment", one_layer, _diluted_alignment, _MOMENTS),

    # The kernel less its mean. A measured distance is to the unchecked law, for Gaussian neurons.
    Formula("centred_law", one_layer, lambda c: c.solve(concentration.centred_law), _CENTRED),
    Formula("gaussian_centred_law", one_layer,
            lambda c: c.solve(concentration.centred_law, checked=False), _CENTRED),
    Formula("left_edge right_edge", one_layer, _centred_edge, _CENTRED, _NEAR),
    Formula("ks_distance_limit", wang_zhu_network,
            lambda c: c.solve(concentration.distance_to, c.two_layer.centred_law), _CENTRED, _NEAR),
    Formula("spectral_error", one_layer, lambda c: c.solve(concentration.spectral_error), _CENTRED),
    Formula("relative_error", one_layer, _over_norm, _CENTRED),
    Formula("frobenius_error", one_layer,
            lambda c: c.solve(concentration.frobenius_error), _MOMENTS),
    Formula("hermite_frobenius_error", wang_zhu_network,
            lambda c: c.solve(concentration.frobenius_error, bias=c.two_layer.hermite_errors[1]),
            _MOMENTS),

    # Ridge regression. The test error and the accuracy both come from a `Forecast`.
    Formula("train_error", layers_of_neurons, _regression(ridge.train_errors), _EQUATIONS),
    Formula("test_error test_accuracy", layers_of_neurons, _forecast, _EQUATIONS),
    Formula("effective_dimension", layers_of_neurons,
            _regression(ridge.effective_dimension), _EQUATIONS),

    # One layer at linear width.
    Formula("top_eigenvalues", random_layer, lambda c: c.layer.equivalents(),
            "Benigni and Péché, Theorem 2.4", [lambda c: c.layer.require_equivalence()]),
]

LIMITS = [
    Formula("centred_law", wang_zhu_network,
            lambda c: c.two_layer.centred_law, _THEOREM_2_1, _WANG_ZHU),
    Formula("left_edge", wang_zhu_network, lambda c: c.two_layer.edges[0], _THEOREM_2_1, _WANG_ZHU),
    Formula("right_edge", wang_zhu_network,
            lambda c: c.two_layer.edges[1], _THEOREM_2_1, _WANG_ZHU),
    Formula("ks_distance_limit", wang_zhu_network, lambda c: 0.0, _THEOREM_2_1, _WANG_ZHU),
    Formula("spectral_error", wang_zhu_network,
            lambda c: c.two_layer.spectral_error(c.width), _THEOREM_2_1, _WANG_ZHU),
    Formula("relative_error", wang_zhu_network, _over_norm, _THEOREM_2_1),
    Formula("frobenius_error", wang_zhu_network,
            lambda c: c.two_layer.frobenius_error(c.width), "Wang and Zhu, Remark 2.4", _WANG_ZHU),
    Formula("lambda_min", wang_zhu_asymptote, lambda c: c.two_layer.floor,
            "Wang and Zhu, Theorems 2.5 and 2.9", [_wang_zhu_holds]),
    Formula("ridge_errors", wang_zhu_regression, _ridge_limit,
            "Wang and Zhu, Theorem 2.17", [_wang_zhu_holds]),
    Formula("top_eigenvalues", random_layer, lambda c: c.layer.top_eigenvalues,
            "Benigni and Péché, Theorem 2.5"),

    # What the infinite-width kernel gives on these very rows, for any model that has one.
    Formula("hermite_error", wang_zhu_network, lambda c: c.two_layer.hermite_errors[0], _INFINITE),
    Formula("hermite_frobenius_error", wang_zhu_network,
            lambda c: c.two_layer.hermite_errors[1], _INFINITE),
    Formula("lambda_min", has_limit,
            lambda c: c.theory.least(c.question.kernel, c.width), _INFINITE),
    Formula("lambda_max", has_limit, lambda c: float(c.eigenvalues[-1]), _INFINITE),
    Formula("eigenvalue", has_limit, lambda c: float(c.eigenvalues[-c.rank]), _INFINITE),
    Formula("label_share", has_limit, _label_share, _INFINITE),
    Formula("effective_rank", has_limit,
            lambda c: float(c.mean.trace() ** 2 / c.mean.square().sum()), _INFINITE),
    Formula("alignment", has_limit, _alignment, _INFINITE),
    Formula("effective_dimension", has_limit, _effective_dimension, _INFINITE),
]

_OF_FEATURES = [
    Formula("eigenvalue", mean_field_kernel,
            _trained(lambda net, q: net.eigenvalues(q.kernel)), _MEAN_FIELD),
    Formula("lambda_max", mean_field_kernel, lambda c: c.value("eigenvalue")[:, 0], _MEAN_FIELD),
    Formula("label_share", mean_field_kernel,
            _trained(lambda net, q: net.label_shares()), _MEAN_FIELD),
    Formula("ridge_test_error", mean_field_kernel,
            _trained(lambda net, q: net.ridge_test_errors(q.ridge or 0.0)), _MEAN_FIELD),
]

LIMITS_OF_TRAINING = [
    *_OF_FEATURES,
    Formula("drift", mean_field_kernel, _trained(lambda net, q: net.drifts()), _MEAN_FIELD),
]

OF_TRAINING = [
    *_OF_FEATURES,
    Formula("loss", mean_field_network, _trained(lambda net, q: net.losses()), _MEAN_FIELD),
    Formula("test_error", mean_field_network,
            _trained(lambda net, q: net.test_errors()), _MEAN_FIELD),
    Formula("train_accuracy test_accuracy", mean_field_network,
            _trained(lambda net, q: net.accuracies(q.quantity == "test_accuracy")), _MEAN_FIELD),
]
# fmt: on
