"""The progress bar of long work."""

import sys

from tqdm import tqdm


def progress_bar(total: int, label: str, unit: str, shown: bool = True) -> tqdm:
    """A bar that appears only after two seconds, and writes seldom to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        total=total,
        desc=label,
        unit=f" {unit}",
        unit_scale=total > 9999,
        delay=2,
        mininterval=interval,
        leave=False,
        disable=not shown,
    )
