"""Three gloo processes on loopback, started once, which run each case as two ranks and as three.

    @on_ranks
    def test_something(group):
        assert ...  # on every rank

The group of two is the last two processes, so its ranks are not those of the world.
"""

import atexit
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback
import warnings
from datetime import timedelta

import pytest

_SECONDS = 120  # after which a rank is taken to hang
_IMPORTED_ONCE = ["nnrmt.empirical.mean", "nnrmt.theory.limits.limit", "pytest", "torch._dynamo"]


def on_ranks(case):
    """Makes a test of `case(group)`, which must be at the top of its module and use no fixture."""

    @pytest.mark.parametrize("size", [2, 3])
    def test(size):
        pipes = [pipe for pipe, _ in _processes()][-size:]
        for pipe in pipes:
            pipe.send((case.__module__, case.__name__, size))
        outcomes = [pipe.recv() if pipe.poll(_SECONDS) else "It hangs." for pipe in pipes]
        if any(outcomes):
            _stop()  # the ranks may be out of step
            pytest.fail("\n".join(f"Rank {r}: {o}" for r, o in enumerate(outcomes) if o), False)

    test.case = case
    return test


@functools.cache
def _processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED_ONCE)
    folder, started = tempfile.TemporaryDirectory(), []
    atexit.register(folder.cleanup)
    for rank in range(3):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, folder.name, theirs), daemon=True)
        process.start()
        started.append((ours, process))
    return started


def _stop():
    for _, process in _processes():
        process.kill()
    _processes.cache_clear()


def _serve(rank, folder, pipe):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    patience = timedelta(seconds=_SECONDS / 2)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, 3, rank)
    groups = {3: dist.group.WORLD, 2: dist.new_group([1, 2], patience)}
    while True:
        module, name, size = pipe.recv()
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                getattr(importlib.import_module(module), name).case(groups[size])
            pipe.send("")
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send(traceback.format_exc())
