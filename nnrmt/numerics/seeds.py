"""Independent random streams, all derived from one seed. The global ones are left as found."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from nnrmt.numerics.checks import whole
from nnrmt.numerics.tensors import CPU


def derive(seed: int, *path: str | int) -> int:
    """The seed of the stream that `path` names, such as ("trial", 3)."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    sequence = np.random.SeedSequence(whole("seed", seed, least=0), spawn_key=key)
    return int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))


def generator(seed: int, *path: str | int, device: torch.device = CPU) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive(seed, *path))


def gaussian(shape: tuple[int, ...], seed: int, *path: str | int) -> torch.Tensor:
    """Standard normal float64 entries, on the CPU."""
    return torch.from_numpy(np.random.default_rng(derive(seed, *path)).standard_normal(shape))


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """For users' code, which draws from the global generators of torch, NumPy and Python.

    Every GPU's is among them, since that code may draw on any, as a lazy layer does on its own.
    """
    kind, seed_gpus = "cuda", torch.cuda.manual_seed_all
    if torch.mps.is_available():
        kind, seed_gpus = "mps", torch.mps.manual_seed
    gpus = getattr(torch, kind)
    count = gpus.device_count() if gpus.is_available() else 0
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(count), device_type=kind):
            torch.default_generator.manual_seed(seed)
            if count:
                seed_gpus(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
