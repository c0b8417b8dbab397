"""Runs tutorials at full size, and saves their figures: python docs/tutorials/draw.py [PAGE…]."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import jupytext
from matplotlib import pyplot

from nnrmt.reporting.style import Style

HERE = Path(__file__).resolve().parent


def draw(page: Path) -> None:
    namespace: dict[str, object] = {}
    cells = [cell.source for cell in jupytext.read(page).cells if cell.cell_type == "code"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Style().applied():
        for cell in cells:
            if cell.startswith("%%sh"):
                subprocess.run(cell.removeprefix("%%sh"), shell=True, check=True)
            else:
                exec(cell, namespace)
        for number in pyplot.get_fignums():
            path = HERE.parent / "images" / f"{page.stem}_{number}.png"
            pyplot.figure(number).savefig(path, bbox_inches="tight")
    pyplot.close("all")


if __name__ == "__main__":
    pyplot.switch_backend("agg")
    for name in sys.argv[1:] or sorted(HERE.glob("*.md")):
        draw(Path(name).resolve())
