"""Say when a smallest eigenvalue is not resolved. It is reported as it is, and never clamped."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from nnrmt.architectures import Draws
from nnrmt.studies.charts import describe


def rounding_notes(draws: Draws, spectra: Mapping[tuple[str, int | None], np.ndarray]) -> list[str]:
    """`spectra` holds ascending eigenvalues of shape (trials, n), by kernel and width."""
    zero: dict[str, list[int | None]] = defaultdict(list)
    rough: dict[str, list[int | None]] = defaultdict(list)
    for (kernel, width), values in spectra.items():
        resolution = draws.resolution(kernel, width or 0, values.max(), values.shape[1])
        if (least := np.abs(values[:, 0]).min()) <= 100 * resolution:
            (zero if least <= resolution else rough)[kernel].append(width)

    def where(kernel: str, widths: list[int | None]) -> str:
        at = f" at width {', '.join(map(str, widths))}" if any(widths) else ""
        return f"λ_min of the {describe({'kernel': kernel})}{at}"

    return [
        *(
            f"{where(*case)} is below what the precision resolves: read it as 0."
            for case in zero.items()
        ),
        *(f"{where(*case)} may be off by over 1% from rounding." for case in rough.items()),
    ]
