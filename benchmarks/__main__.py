"""Measure the speed targets, and print them as a Markdown table."""

import argparse
import importlib
import os
import platform
import shutil
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import ROOT, Row
from nnrmt.numerics.products import resolve_backend

PEERS = ("neural-tangents", "freealg", "weightwatcher")
# Each section's module, and the peers whose interpreters its `run` takes.
SECTIONS = {
    "kernels": ("kernels", ()),
    "precision": ("precision", ()),
    "theory": ("theory", PEERS[:2]),
    "modules": ("module_ntk", ("neural-tangents",)),
    "limits": ("limits", ("neural-tangents",)),
    "layers": ("layers", ("weightwatcher",)),
    "operators": ("operators", ()),
    "distributed": ("distributed", ()),
    "finite_width": ("finite_width", ()),
    "predicting": ("predicting", ()),
    "training": ("training", ()),
    "tables": ("tables", ()),
    "studies": ("studies", ()),
    "accuracy": ("accuracy", ()),
}


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    start = time.perf_counter()
    print(f"{hardware()}\n")
    print("| what | measured | target | met | error against float64 |\n|---|---|---|---|---|")
    for name in options.sections or SECTIONS:
        module, peers = SECTIONS[name]
        print(markdown(Row(f"**{name}**", "", "", None)), flush=True)
        section = importlib.import_module(f"benchmarks.{module}")
        for row in section.run(*(getattr(options, peer) for peer in peers)):
            print(markdown(row), flush=True)
    print(f"\nThe run took {(time.perf_counter() - start) / 60:.1f} minutes.")


def markdown(row: Row) -> str:
    met = "" if row.met is None else "yes" if row.met else "**no**"
    cells = row.what, row.measured, row.target, met, row.error
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def hardware() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{_processor()}, {torch.get_num_threads()} threads on {os.cpu_count()} CPUs, {gpu}.\n"
        f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"NumPy {np.__version__}. CPU back end: {resolve_backend('auto')}."
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    family = f"family {fields['cpu family']}, " if "cpu family" in fields else ""
    return f"{name} ({family}{torch.backends.cpu.get_cpu_capability()})"


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    for peer in PEERS:
        usual = ROOT / ".peers" / peer / "bin" / "python"
        parser.add_argument(
            f"--{peer}",
            dest=peer,
            metavar="PYTHON",
            default=str(usual) if usual.exists() else None,
            help=f"an interpreter that has {peer}; by default {usual.relative_to(ROOT)}",
        )
    options = parser.parse_args(arguments)
    for name in options.sections:
        if name not in SECTIONS:
            parser.error(f"the section {name} is unknown: choose from {', '.join(SECTIONS)}.")
    for peer in PEERS:
        if (python := getattr(options, peer)) and not shutil.which(python):
            parser.error(f"--{peer} {python} cannot be run: give the path of an interpreter.")
    return options


if __name__ == "__main__":
    main()
