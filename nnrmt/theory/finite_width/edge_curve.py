"""The smallest eigenvalue along a ladder: in closed form where that is as accurate, and checked."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.bounds import (
    require_calm,
    require_gaussian,
    require_shared,
    require_sure,
)
from nnrmt.theory.finite_width.budget import Budget
from nnrmt.theory.finite_width.curves import Curve, nearest
from nnrmt.theory.finite_width.edge import left_edge
from nnrmt.theory.finite_width.kernel import Kernel
from nnrmt.theory.finite_width.old_bordered import square
from nnrmt.theory.finite_width.pencil import Pencil
from nnrmt.theory.tracy_widom import Extreme

_SWEEPS = 22
_MOST_UNREST = 0.25
_RESOLVED = 1e-9  # of the diagonal: ten times the tolerance of the layers' integrals
_AS_ACCURATE, _ACCURATE_ENOUGH = 0.06, 0.12  # bounds on the loss that the closed form leaves out


class EdgeCurve(Curve[Extreme]):
    quantity = "lambda_min"

    def __init__(self, kernel_at: Callable[[int], Kernel], budget: Budget) -> None:
        super().__init__(kernel_at, budget)
        self._pencil: tuple[Kernel, Pencil] | None = None
        self._starts: dict[int, tuple[float, Tensor]] = {}

    def _answer(self, kernel: Kernel, width: int) -> Extreme:
        values = kernel.eigenpairs[0]
        least = float(values[0])
        if kernel.features < kernel.n or least <= rounding_floor(float(values[-1]), kernel.n):
            return Extreme(0.0, 0.0)
        is_resolved = least > _RESOLVED * float(values.mean())
        require(is_resolved, "it is too near to 0", "the integrals do not resolve the limit's")
        require(kernel.features > 1.05 * kernel.n, "it is too near to 0", "the rank is barely full")
        found, resolvent = self._closed_form(kernel) or self._solved(kernel, width)
        self._heights[width] = np.log([max(found.mean, 0) / least + 0.05]) / 3
        require(found.std < 0.3 * found.mean, "it is too near to 0", "the law has no clear edge")
        require_gaussian(kernel.displacement(resolvent), 0.05)
        scatter = kernel.scatter(resolvent)
        if kernel.unevenness:
            require_calm(scatter, 0.2 if kernel.depth == 1 else 0.08)
            require_shared(kernel.missed_loss(resolvent), 0.5)
        else:
            require_calm(scatter, 0.06)
            unrest, cause = kernel.unrest(resolvent), "a few neurons carry its weakest directions"
            require(unrest < _MOST_UNREST, cause, f"their loads vary by {math.sqrt(unrest):.0%}")
        # In simulations this much of the scatter moves the edge as a whole.
        shared = scatter / (3 if kernel.unevenness else 8)
        return found._replace(std=math.sqrt(found.std**2 + shared * found.mean**2))

    def _closed_form(self, kernel: Kernel) -> tuple[Extreme, Tensor] | None:
        """The edge if the first layer's part of a two-layer NTK is as good as fixed."""
        if kernel.depth > 1 or (rest := kernel.rest) is None:
            return None
        if self._pencil is None or not self._pencil[0].has_limit_of(kernel):
            self._pencil = kernel, Pencil(square(kernel.top, kernel.n), square(rest, kernel.n))
        edge, resolvent = self._pencil[1].edge(kernel.hidden[0].width)
        loss = kernel.loss_of_rest(resolvent, resolvent @ resolvent)
        most = _AS_ACCURATE if self._budget.is_thorough else _ACCURATE_ENOUGH
        return (Extreme(edge, 0.0), resolvent) if edge > 0 and loss < most else None

    def _solved(self, kernel: Kernel, width: int) -> tuple[Extreme, Tensor]:
        self._budget.spend(kernel, _SWEEPS)
        equations, values = kernel.equations(), kernel.eigenpairs[0]
        guess = math.log(1.3 * float((1 / (values - values[0] / 2)).mean())), equations.undamped()
        found, (first, _, last) = left_edge(equations, *(nearest(self._starts, width) or guess))
        self._starts[width] = first.level, first.state
        require_sure(equations.guesswork(last.state, last.resolvent), 0.3)
        return found, last.resolvent
