"""The permission to solve the full equations, and the warning that they will take long."""

from collections.abc import Callable
from dataclasses import dataclass

from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.bounds import require_calm
from nnrmt.theory.finite_width.kernel import Kernel

_LONG = 1e11  # about half a minute on two cores
_SOLVES_AHEAD = 8  # as many as a usual ladder has widths
_HOPELESS = 1.0  # a scatter of the kernel's diagonal at which no check would pass


@dataclass
class Budget:
    """Work is counted in eigendecompositions, each of size n as n³."""

    is_thorough: bool
    warn: Callable[[str], None]
    spent: float = 0.0
    _has_warned: bool = False

    def spend(self, kernel: Kernel, sweeps: int) -> None:
        """Object, unless this many sweeps of the equations are allowed and worth making."""
        require(self.is_thorough, "it needs the full equations", "theory=cheap skips them")
        require_calm(kernel.scatter_of_rows, _HOPELESS)
        count = sweeps * kernel.cost
        if not self._has_warned and self.spent + _SOLVES_AHEAD * count * kernel.n**3 > _LONG:
            self._has_warned = True
            self.warn(
                f"Each solve of the finite-width equations costs about {count:.0f} "
                f"eigendecompositions of size {kernel.n}, where a trial takes two, so they "
                "dominate this run: theory=cheap skips them."
            )
        self.spent += count * kernel.n**3
