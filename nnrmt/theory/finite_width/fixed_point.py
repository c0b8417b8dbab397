"""Fixed points by Anderson's (1965) acceleration, which on an affine map is GMRES."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError

_MEMORY = 8
_RETREATS = 12


def fixed_point(
    step: Callable[[Tensor], Tensor],
    start: Tensor,
    tolerance: float,
    reach: float = 1.5,
    most_steps: int = 120,
) -> Tensor:
    """The vector x = step(x), once neither the step nor its extrapolation moves it by `tolerance`.

    No extrapolation goes further than `reach`. One that leaves the domain of `step`, which then
    raises an `AccuracyError`, is drawn back.
    """
    x, residual = start, step(start) - start
    moves, changes = (start.new_zeros(_MEMORY, len(start)) for _ in range(2))
    for count in range(most_steps):
        move = _extrapolated(residual, moves[:count], changes[:count], reach)
        if max(move.norm(), residual.norm()) < tolerance:
            return x + move
        move, following = _tried(step, x, move)
        moves[count % _MEMORY], changes[count % _MEMORY] = move, following - residual
        x, residual = x + move, following
    raise AccuracyError(f"they did not settle in {most_steps} steps")


def _extrapolated(residual: Tensor, moves: Tensor, changes: Tensor, reach: float) -> Tensor:
    if not len(moves):
        return residual
    products = changes @ changes.T
    scales = products.diagonal().sqrt() + 1e-300
    inverse = torch.linalg.pinv(products / scales / scales[:, None], rtol=1e-11, hermitian=True)
    weights = inverse @ (changes @ residual / scales) / scales
    leap = -(weights @ moves + weights @ changes)
    return residual + leap * min(1.0, reach / float(leap.norm() + 1e-300))


def _tried(step: Callable[[Tensor], Tensor], x: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
    """The move, halved until `step` accepts it, and the residual there."""
    for _ in range(_RETREATS):
        try:
            return move, step(x + move) - (x + move)
        except AccuracyError:
            move = move / 2
    return move, step(x + move) - (x + move)
