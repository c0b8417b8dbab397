"""`Reference`: the expected kernels that drawn ones are held against."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nnrmt.theory.kernels import ExpectedKernels


@dataclass(frozen=True, eq=False)
class Reference:
    """Expected kernels by name: of the rows, and between them and the test rows.

    width: the one width that they hold for, or None if they hold for all.
    parts: if they are a sampled mean, its independent and equal shares.
    """

    square: Mapping[str, Tensor]
    cross: Mapping[str, Tensor] = field(default_factory=dict)
    width: int | None = None
    parts: Sequence["Reference"] = ()

    @staticmethod
    def mean(draws: Iterable["Reference"]) -> "Reference":
        """A running mean, which holds two draws at a time."""
        draws = iter(draws)
        mean = next(draws)
        for seen, draw in enumerate(draws, start=2):
            square, cross = (
                {name: old[name].lerp(new[name], 1 / seen) for name in old}
                for old, new in [(mean.square, draw.square), (mean.cross, draw.cross)]
            )
            mean = replace(mean, square=square, cross=cross)
        return mean

    @staticmethod
    def of_parts(parts: Sequence["Reference"]) -> "Reference":
        return replace(Reference.mean(parts), parts=parts)

    def jackknife(self) -> Iterator["Reference"]:
        """The mean with each part left out in turn."""
        return map(Reference.mean, itertools.combinations(self.parts, len(self.parts) - 1))

    def to(self, device: torch.device) -> "Reference":
        square, cross = (
            {name: kernel.to(device) for name, kernel in kernels.items()}
            for kernels in (self.square, self.cross)
        )
        return Reference(square, cross, self.width, [part.to(device) for part in self.parts])


def by_name(expected: ExpectedKernels) -> dict[str, Tensor]:
    """Φ as "ck" and, if there is a Ψ, it as "psi" and their sum as "ntk"."""
    phi, psi, _ = expected
    return {"ck": phi} if psi is None else {"ck": phi, "psi": psi, "ntk": phi + psi}
