"""`Theory`: the one predictor, which answers from a description of a network and from the rows.

It knows a network only by its graph at infinite width, so a built-in network and a user's own
module of the same structure get the same answers. Where there is no such graph, the limits come
from a mean over other networks. It never sees a trial. formulas.py has the table that it answers
from.
"""

import functools
import logging
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from nnrmt.errors import AccuracyError, InputError, cause_of
from nnrmt.numerics.spectra import eigenpairs, eigenvalues, rounding_floor
from nnrmt.numerics.tensors import CPU
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Answer, NoTheory, Question, Refusal, require
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dynamics import Descent
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.formulas import Case, formulas_for, has_limit, height_of
from nnrmt.theory.limits import Limit
from nnrmt.theory.mean_field import MeanField, Neuron
from nnrmt.theory.sampled import SAMPLED, UNSTEADY, Expected, steady
from nnrmt.theory.wang_zhu import Orthonormality, TwoLayerKernel

_KEPT_BYTES = 5e8  # of the expected kernels at different widths
_COPIES_OF_A_SAMPLE = 5  # a sampled mean and its parts
_LONG_SECONDS = 60  # beyond which theory=cheap skips the infinite-width kernels

Answers = dict[int, Answer | Refusal]  # by width


class Description(NamedTuple):
    """What the theory is told of a family of networks.

    Attributes:
        limit: Gives the graph of the network of a width, on the training and the test rows. It
            raises `NoTheory` or `InputError` if there is none. A second argument gives the
            `layers` of the `Limit`.
        common_width: A width whose infinite-width kernels hold for all widths. Under PyTorch's
            default initialisation there is none, since the NTK grows with the width.
        sampled: Gives the mean kernels of other networks than the trials'.
        is_random: Tells whether those networks differ from each other, and so have a mean.
    """

    limit: Callable[..., Limit]
    common_width: int | None = None
    sampled: Callable[[int], Expected] | None = None
    is_random: Callable[[int], bool] = lambda width: False


class Theory:
    """Answers questions about a family of networks on given rows, and computes each part once.

    Args:
        x: The flat training rows, in float64 on the CPU, as `x_test` are.
        is_thorough: Whether to go beyond the closed forms, to the solves that may take long.
        memory: About how many bytes the making of the infinite-width kernels may use.

    Attributes:
        notes: What a reader of the limits should know, such as that they are approximate.
    """

    def __init__(
        self,
        description: Description,
        x: Tensor,
        x_test: Tensor,
        *,
        is_thorough: bool = True,
        memory: float = 1e9,
        progress: bool = False,
    ) -> None:
        self.description, self.x, self.x_test = description, x, x_test
        self._is_thorough, self._memory, self._progress = is_thorough, memory, progress
        self.notes: list[str] = []
        self._answers: dict[tuple[Question, int], Answer | Refusal] = {}
        self._chains: dict[int, Chain | NoTheory] = {}
        self._spectra: dict[tuple[str, int], np.ndarray] = {}
        self._dearest: dict[Question, float] = {}  # the most work that one width has taken
        self.release()

    def release(self) -> None:
        """Drops every n × n matrix, and keeps the answers. What is needed is computed again."""
        x, x_test = self.x, self.x_test
        self.ladder = Ladder(self.dense_layers, x, x_test, self._is_thorough, self._warn)
        kept = max(int(_KEPT_BYTES / (16 * len(x) * (len(x) + len(x_test)) + 1)), 1)
        self._limit = functools.lru_cache(1)(self._read)
        self._expected = functools.lru_cache(kept)(self._evaluate)
        self._sampled = functools.lru_cache(max(kept // _COPIES_OF_A_SAMPLE, 1))(self._sample)
        self._on_sample = functools.lru_cache(1)(self._theories_of_sample)
        self._inner = functools.lru_cache(1)(self._evaluate_inner)
        self.eigenvectors = functools.lru_cache(1)(lambda *which: eigenpairs(self.mean(*which))[1])
        self.mean_field = functools.lru_cache(1)(self._mean_field)
        self._two_layer = functools.lru_cache(3)(self._as_two_layer)

    def interpolate(self, kernels: Sequence[str]) -> None:
        """Reads no more networks: one of another width is taken to lie between those that it has.

        Each of its numbers follows a power of the width, which is exact for PyTorch's and Kaiming's
        initialisations and near for others. So the answers from here on serve only a figure.
        """
        chains, x_test = dict(self._chains), self.x_test if len(self.x_test) else None

        def limit(width: int) -> Limit:
            low = max((each for each in chains if each <= width), default=min(chains))
            high = min((each for each in chains if each >= width), default=max(chains))
            share = math.log(width / low) / (math.log(high / low) or 1)
            return Limit.of_chain(
                _between(chains[low], chains[high], share), self.x, x_test, kernels
            )

        if self.description.common_width is None:
            self.description = Description(limit)

    def answers(
        self, questions: Sequence[Question], widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[Question, Answers]:
        """The answer to each question at each width, from the widest down.

        It also answers at those of the widths `between` where a figure's curve would bend.
        """
        found: dict[Question, Answers] = {question: {} for question in questions}
        dearest = self._dearest
        for width in sorted(widths, reverse=True):
            for question in questions:
                before = self.ladder.spent
                found[question][width] = self.answer(question, width)
                dearest[question] = max(dearest.get(question, 0.0), self.ladder.spent - before)
        for question in questions if between else ():
            self._smooth(question, found[question], between, dearest[question])
        return found

    def answer(self, question: Question, width: int) -> Answer | Refusal:
        """The value of the first formula that applies and passes its checks.

        If there is none, the refusal is that of the last one that applied, or else of the last.
        """
        if (question, width) not in self._answers:
            found = self._first_to_hold(Case(self, question, width))
            is_of_limit = question.column == "limit" and not question.kernel.startswith("ck_")
            if isinstance(found, NoTheory) and is_of_limit and self.is_sampled(width):
                found = self._answer_from_sample(question, width)
            self._answers[question, width] = found
        return self._answers[question, width]

    def chain(self, width: int) -> Chain:
        """The network of this width as a plain row of dense layers, or else a refusal."""
        if not (chain := self.dense_layers(width)).is_plain:
            raise NoTheory("with norms or pooling, the finite width gives only ridge and λ_min")
        return chain

    def dense_layers(self, width: int) -> Chain:
        """The network of this width as a chain, with any norms or pooling, or else a refusal."""
        common = self.description.common_width
        if common not in (None, width):
            self.dense_layers(common or width)  # if that is no chain, the others need not be read
        if width not in self._chains:
            self._limit(width)
        if isinstance(chain := self._chains[width], NoTheory):
            raise chain.with_traceback(None)
        return chain

    def infinite(self, width: int) -> Expected:
        """The kernels that a network of this width scatters around, or else a refusal."""
        if isinstance(found := self._expected(self._shared(width)), NoTheory):
            raise found.with_traceback(None)
        return found

    def expected(self, width: int) -> Expected | None:
        """The kernels to measure against: the infinite-width ones, or else a sampled mean."""
        found = self._expected(self._shared(width))
        if not isinstance(found, NoTheory):
            return found
        return self._sampled(width) if self.description.is_random(width) else None

    def is_sampled(self, width: int) -> bool:
        """Whether no rule gives the expected kernels, and a sampled mean does."""
        has_no_rule = isinstance(self._limit(self._shared(width)), NoTheory)
        return has_no_rule and self.description.is_random(width)

    def of_expected(self, width: int, quantity: Callable[["Theory"], ArrayLike]) -> np.ndarray:
        """A quantity of the infinite-width kernels or, if no rule gives those, of a sampled mean.

        It is NaN wherever the mean leaves it uncertain. `quantity` may raise a refusal.
        """
        if not self.is_sampled(width):
            return np.asarray(quantity(self))
        value, *replicas = map(quantity, self._on_sample(width))
        return steady(value, np.asarray(replicas))

    def mean(self, kernel: str, width: int) -> Tensor:
        """One kernel at infinite width, on the training rows."""
        self._require_within_reach(kernel, width)
        if kernel.startswith("ck_"):
            return self._inner(self._shared(width))[kernel]
        return self.infinite(width).square[kernel]

    def spectrum(self, kernel: str, width: int) -> np.ndarray:
        """The eigenvalues of `mean`, in ascending order."""
        if (key := (kernel, self._shared(width))) not in self._spectra:
            self._spectra[key] = eigenvalues(self.mean(kernel, width))
        return self._spectra[key]

    def least(self, kernel: str, width: int) -> float:
        """λ_min of `mean`, unless it is lost in the error of the integrals."""
        values = self.spectrum(kernel, width)
        least, floor = float(values[0]), rounding_floor(float(values[-1]), len(values))
        require(
            not floor < abs(least) < thresholds.RESOLVED_LIMIT * float(values.mean()),
            f"it is under {thresholds.RESOLVED_LIMIT:g} of the kernel's diagonal, where the "
            "integrals no longer resolve it",
        )
        return least

    def margin(self, kernel: str, width: int) -> float:
        """A size that one layer's λ_min stays above, which tells how much rounding is harmless.

        It is λ_min of the mean, shrunk as a sample covariance's would be.
        """
        values = self.spectrum(kernel, width)
        least = float(values[0]) * (values[0] > rounding_floor(float(values[-1]), len(values)))
        return least * (1 - math.sqrt(min(len(values) / width, 1))) ** 2

    def two_layer(self, kernel: str, width: int) -> TwoLayerKernel:
        """The kernel in Wang and Zhu's terms, or a refusal if its network is not of their kind."""
        require(
            TwoLayerKernel.describes(self.chain(width), kernel),
            "Wang and Zhu's theorems are for one hidden layer with no biases",
        )
        return self._two_layer(kernel, self._shared(width))

    @functools.cached_property
    def geometry(self) -> Orthonormality:
        return Orthonormality.of(self.x)

    def note(self, sentence: str) -> None:
        """Adds a note once, though each width may say it with other numbers."""
        if without_numbers(sentence) not in map(without_numbers, self.notes):
            self.notes.append(sentence)

    def _first_to_hold(self, case: Case) -> Answer | Refusal:
        misfit, failure = Refusal("the theory has no formula for that"), None
        for formula in formulas_for(case.question):
            try:
                self._require_within_reach(case.question.kernel, case.width)
                formula.applies(case)
            except Refusal as refusal:
                misfit = refusal.with_traceback(None)
                continue
            try:
                for check in formula.checks:
                    check(case)
                return Answer(formula.function(case), formula.method)
            except Refusal as refusal:
                failure = refusal.with_traceback(None)  # whose frames would hold n × n matrices
            except AccuracyError as error:
                failure = Refusal("the solver failed its own check", str(error).rstrip("."))
            except InputError as error:
                failure = Refusal("the equations cannot be set up", str(error).rstrip("."))
        return failure or misfit

    def _answer_from_sample(self, question: Question, width: int) -> Answer | Refusal:
        def value_in(theory: Theory) -> float:
            return Case(theory, question, width).value(question.quantity)

        if not any(formula.applies is has_limit for formula in formulas_for(question)):
            return Refusal("a mean over initialisations does not give it")
        try:
            value = float(self.of_expected(width, value_in))
        except Refusal as refusal:
            return refusal.with_traceback(None)
        return Refusal(UNSTEADY) if math.isnan(value) else Answer(value, SAMPLED)

    def _sample(self, width: int) -> Expected:
        assert self.description.sampled is not None
        mean = self.description.sampled(width)
        self.note(
            "The expected kernel, and so `limit`, is a mean over model.initialisations other "
            f"networks of the same width. At width {width}, {mean.draws} of them leave a standard "
            f"error of {mean.error:.1%} in Frobenius norm: model.tolerance sets a smaller one."
        )
        return mean.to(CPU)

    def _theories_of_sample(self, width: int) -> list["Theory"]:
        """The theory of the sampled mean, and then those of the jackknife's means."""
        mean = self._sampled(width)
        return [_OfSample(self, kernels) for kernels in (mean, *mean.jackknife())]

    def _smooth(
        self, question: Question, found: Answers, between: Iterable[int], dearest: float
    ) -> None:
        answered = [width for width, answer in found.items() if isinstance(answer, Answer)]
        if not answered:
            return
        widest, heights = cast(Answer, found[max(answered)]), dict[int, np.ndarray]()

        def record(width: int) -> None:
            found[width] = answer = self.answer(question, width)
            height = height_of(question, answer, widest) if isinstance(answer, Answer) else None
            if height is not None:
                heights[width] = np.array([height])

        for width in list(found):
            record(width)
        for width in self.ladder.smoothing(heights, set(between), dearest):
            record(width)

    def _require_within_reach(self, kernel: str, width: int) -> None:
        """Refuses an inner layer's CK that is too deep, or that is scaled unlike the last one."""
        if not kernel.startswith("ck_"):
            return
        layer, deepest = int(kernel[3:]), thresholds.DEEPEST_LAW
        require(layer <= deepest, f"the inner layers beyond ck_{deepest} would take too long")
        chain = self.chain(width)
        require(
            all(math.isclose(s, chain.ck_scale) for s in chain.inner_scales[layer - 1 : layer]),
            "the model multiplies that layer's features by another constant than the last one's",
        )

    def _shared(self, width: int) -> int:
        return self.description.common_width or width

    def _read(self, width: int) -> Limit | NoTheory:
        """Reads the network of one width, and keeps its chain."""
        try:
            limit = self.description.limit(width)
        except (NoTheory, InputError) as error:
            cause = f"the model has no infinite-width kernels here. {cause_of(error).rstrip('.')}"
            refusal = self._chains[width] = NoTheory(getattr(error, "cause", cause))
            return refusal
        if limit.caveats:
            self._chains[width] = NoTheory("the model's `limit` is itself only approximate")
        else:
            cause = "the finite-width theory is for a plain row of dense layers and layer norms"
            self._chains[width] = limit.chain() or NoTheory(cause)
        return limit

    def _evaluate(self, width: int) -> Expected | NoTheory:
        """A run has test rows only if a study needs them, so the cross terms come at once."""
        if isinstance(limit := self._limit(width), NoTheory):
            return limit
        has_test_rows = len(self.x_test) > 0
        seconds = limit.seconds() + (has_test_rows and limit.seconds(cross=True))
        is_dense = isinstance(chain := self._chains[width], Chain) and not chain.patches
        if seconds > _LONG_SECONDS and not is_dense:
            cost = f"infinite-width kernels take about {seconds / 60:.0f} min"
            if not self._is_thorough:
                return NoTheory(f"the {cost}, so they are skipped; theory=full computes them")
            self.note(f"The {cost}: theory=cheap samples them instead.")
        try:
            square = limit.square(self._memory, self._progress)
            cross = limit.cross(self._memory, self._progress) if has_test_rows else {}
        except InputError as error:
            if self.description.common_width and is_dense:
                raise  # a built-in network's fault lies in the request
            return NoTheory(f"the infinite-width kernels fail. {cause_of(error).rstrip('.')}")
        for caveat in limit.caveats:
            self.note(caveat)
        return Expected(square, cross, None if self.description.common_width else width).to(CPU)

    def _evaluate_inner(self, width: int) -> dict[str, Tensor]:
        chain = self.chain(width)
        names = [
            f"ck_{layer}" for layer in range(1, min(len(chain.hidden), thresholds.DEEPEST_LAW + 1))
        ]
        return Limit.of_chain(chain, self.x.cpu(), kernels=names).square(
            self._memory, self._progress
        )

    def _mean_field(self, neuron: Neuron, descent: Descent) -> MeanField:
        if MeanField.is_long(descent, len(self.x)):
            require(self._is_thorough, "the mean field takes long", "theory=cheap skips it")
            self._warn(
                "The mean field costs about as much as training a network of width 4,000, and "
                "half as much again for each width: theory=cheap skips it."
            )
        return MeanField(neuron, descent, self.x, self.x_test)

    def _as_two_layer(self, kernel: str, width: int) -> TwoLayerKernel:
        mean = self.mean(kernel, width)
        return TwoLayerKernel.of(self.chain(width), kernel, self.x, self.geometry, mean)

    def _warn(self, sentence: str) -> None:
        logging.getLogger("nnrmt").warning(sentence)  # now, while the run can still be stopped
        self.note(sentence)


class _OfSample(Theory):
    """A theory that takes a sampled mean for the infinite-width kernels, and knows nothing else."""

    def __init__(self, parent: Theory, kernels: Expected) -> None:
        super().__init__(parent.description, parent.x, parent.x_test)
        self._kernels = kernels

    def infinite(self, width: int) -> Expected:
        return self._kernels

    def chain(self, width: int) -> Chain:
        raise Refusal("a sampled mean has no layers")

    def least(self, kernel: str, width: int) -> float:
        """A mean of too few narrow networks is singular, though the expected kernel need not be."""
        values = self.spectrum(kernel, width)
        require(values[0] > rounding_floor(float(values[-1]), len(values)), UNSTEADY)
        return float(values[0])


def _between(low: Any, high: Any, share: float) -> Any:
    """The chain, or a part of one, at this share of the way between two, in logarithms."""
    if isinstance(low, Chain | Dense) and type(high) is type(low):
        return type(low)(*_between((*vars(low).values(),), (*vars(high).values(),), share))
    if isinstance(low, tuple) and isinstance(high, tuple) and len(low) == len(high):
        return tuple(_between(*pair, share) for pair in zip(low, high, strict=True))
    if isinstance(low, float | int) and isinstance(high, float | int) and low * high > 0:
        value = low * (high / low) ** share
        return round(value) if isinstance(low, int) else value
    if low != high or isinstance(low, NoTheory):
        raise NoTheory("the networks of the nearest widths are not one row of dense layers")
    return low


def without_numbers(sentence: str) -> str:
    return re.sub(r"\d[\d.e+-]*", "", sentence)
