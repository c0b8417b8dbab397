import contextlib
import gc
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # workers that share cores would spin in each other's way
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--browser", action="store_true", help="open TensorBoard in Chromium too")
    parser.addoption("--slurm", action="store_true", help="submit small jobs to your Slurm too")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch, pandas and the collected tests


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test of a device that is not here gets a pretend one, and so do its fixtures."""
    import torch

    with contextlib.ExitStack() as stack:
        for kind in ("cuda", "mps"):
            if item.get_closest_marker(kind) and not getattr(torch, kind).is_available():
                from tests.devices.pretend import pretend_gpu

                stack.enter_context(pretend_gpu(kind))
        return (yield)


def pytest_runtest_setup(item):
    for optional in ("browser", "slurm"):
        if item.get_closest_marker(optional) and not item.config.getoption(optional):
            pytest.skip(f"runs only with --{optional}")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str
    folder: Path

    @property
    def table(self):
        import nnrmt

        assert self.status == 0, self.err
        return nnrmt.load_results(self.folder)

    @property
    def record(self):
        return json.loads((self.folder / "run.json").read_bytes())


@pytest.fixture
def always_estimating(monkeypatch):
    """An operator of over 512 rows then estimates its spectrum, as a large one does."""
    monkeypatch.setattr("nnrmt.numerics.operators.lanczos._USUAL_STEPS", 0)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A user's folder. The plug-ins that are imported from it are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def command(here, capsys):
    """Runs `nnrmt` in this process, into a named folder, and by default without figures."""
    from nnrmt.cli import main

    def run(line, *more, folder="out", figures=False):
        arguments = [*line.split(), *more]
        if folder:
            kind = "sweep" if "-m" in arguments else "run"
            arguments += [f"hydra.{kind}.dir={folder}", *["figures=false"] * (not figures)]
        status = main(arguments)
        return Outcome(status, *capsys.readouterr(), here / (folder or "outputs"))

    return run
