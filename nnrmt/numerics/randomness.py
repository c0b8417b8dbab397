"""Seeded randomness: independent streams, the laws of weights, and sequences of neurons.

Every stream is derived from one seed and a name. The global generators are left as they are found.
"""

import contextlib
import math
import random
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import non_negative, one_of, positive, whole
from nnrmt.numerics.tensors import CPU

ENTRY_LAWS = ("gaussian", "rademacher", "uniform", "gaussian_rademacher")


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
    """Seed the global generators of torch, NumPy and Python for a user's code, then restore them.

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


@dataclass(frozen=True)
class Entries:
    """The law of a random matrix's entries, such as a network's weights. It is symmetric about 0.

    Attributes:
        name: "gaussian", "rademacher", "uniform" or "gaussian_rademacher".
        variance: The variance of one entry.
        gaussian_share: Under "gaussian_rademacher" an entry is Gaussian with this probability,
            and Rademacher otherwise.

    Examples:
        >>> import nnrmt
        >>> signs = nnrmt.Entries("rademacher", variance=4)
        >>> nnrmt.TwoLayerNet(3, 100, weights=signs).W.unique().tolist(), signs.kurtosis
        ([-2.0, 2.0], 1.0)
    """

    name: str = "gaussian"
    variance: float = 1.0
    gaussian_share: float = 0.5

    def __post_init__(self) -> None:
        one_of("entries", self.name, ENTRY_LAWS)
        positive("variance", self.variance)
        if non_negative("gaussian_share", self.gaussian_share) > 1:
            raise InputError(f"gaussian_share={self.gaussian_share} is a probability: give 0 to 1.")

    @property
    def kurtosis(self) -> float:
        """The kurtosis of an entry, E x⁴ / (E x²)²."""
        pure = {"gaussian": 3.0, "rademacher": 1.0, "uniform": 1.8}
        return pure.get(self.name, 1 + 2 * self.gaussian_share)

    def fill(self, out: Tensor, source: torch.Generator) -> Tensor:
        """Overwrite `out` with independent draws."""
        std = math.sqrt(self.variance)
        if self.name == "gaussian":
            return out.normal_(0, std, generator=source)
        if self.name == "uniform":
            return out.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std, generator=source)
        if self.name == "rademacher":
            return out.random_(2, generator=source).mul_(2 * std).sub_(std)
        out.normal_(0, std, generator=source)
        keep = torch.empty_like(out).uniform_(generator=source) < self.gaussian_share
        return torch.where(keep, out, torch.full_like(out, std).copysign_(out), out=out)


def as_entries(entries: Entries | str) -> Entries:
    return entries if isinstance(entries, Entries) else Entries(entries)


@dataclass(frozen=True)
class Neurons:
    """An endless sequence of neurons (w, a), with w in ℝ^dim, of which any stretch can be drawn.

    Each page of neurons has a seed of its own and is always drawn whole, in float32. So a
    neuron depends on neither the stretch that it is drawn in nor the precision of its use.
    """

    dim: int
    seed: int
    entries: Entries = Entries()
    device: torch.device = CPU

    @property
    def _page(self) -> int:
        # Changing this changes every seeded network.
        budget = 2**19 if self.device.type == "cpu" else 2**24
        return min(2 ** max(budget // self.dim, 1).bit_length() // 2, budget // 2**9)

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """W of shape (stop − start, dim) and a of shape (stop − start,)."""
        return self._draw(start, stop, *self._store(len(self._pages(start, stop))))

    def blocks(self, start: int, stop: int, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (W, a) in blocks cut at the multiples of `size`. Each may overwrite the last."""
        # After a product torch's idle threads spin for some milliseconds, and hold back those
        # that draw. So a few blocks are drawn at a time.
        stretch = size * min(max(2**25 // (size * self.dim), 1), 8)
        store = self._store(min(stretch, stop - start) // self._page + 2)
        for first, last in _cut(start, stop, stretch):
            w, a = self._draw(first, last, *store)
            sizes = [right - left for left, right in _cut(first, last, size)]
            yield from zip(w.split(sizes), a.split(sizes), strict=True)

    def _pages(self, start: int, stop: int) -> range:
        return range(start // self._page, -(-stop // self._page))

    def _store(self, pages: int) -> tuple[Tensor, Tensor]:
        w = torch.empty(pages, self._page, self.dim, dtype=torch.float32, device=self.device)
        return w, w.new_empty(pages, self._page)

    def _draw(self, start: int, stop: int, w: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        pages = self._pages(start, stop)

        def fill(index: int) -> None:
            with torch.inference_mode(w.is_inference()):  # a new thread does not inherit it
                self._fill_page(pages[index], w[index], a[index])

        if self.device.type == "cpu" and len(pages) * w[0].numel() > 2**20:
            # A CPU generator runs on one core, so the pages are shared among the cores.
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(fill, range(len(pages))))
        else:
            for index in range(len(pages)):
                fill(index)
        wanted = slice(start - pages[0] * self._page, stop - pages[0] * self._page)
        return w.flatten(0, 1)[wanted], a.flatten()[wanted]

    def _fill_page(self, page: int, *layers: Tensor) -> None:
        if self.device.type == "cpu" and self.entries.name == "gaussian":
            bits = np.random.SFC64(derive(self.seed, "neurons", page))
            for layer in layers:
                _box_muller(layer.view(-1).numpy(), self.entries.variance, bits)
        else:
            source = generator(self.seed, "neurons", page, device=self.device)
            for layer in layers:
                self.entries.fill(layer, source)


def _box_muller(out: np.ndarray, variance: float, bits: np.random.BitGenerator) -> None:
    """Fill a float32 vector with Gaussians, faster than torch's or NumPy's own samplers do."""
    half = (len(out) + 1) // 2
    first, second = bits.random_raw(half).view(np.uint32).reshape(2, half)
    radius, angle = first.astype(np.float32), second.view(np.int32).astype(np.float32)
    radius += 0.5
    radius *= 2.0**-32  # uniform on (0, 1], and fine enough near 0 to reach 6.7 deviations
    np.log(radius, out=radius)
    radius *= -2 * float(variance)
    np.sqrt(radius, out=radius)
    angle *= math.pi * 2.0**-31
    rest = len(out) - half
    np.multiply(np.cos(angle, out=out[:half]), radius, out=out[:half])
    np.multiply(np.sin(angle[:rest], out=out[half:]), radius[:rest], out=out[half:])


def _cut(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    for multiple in range(start - start % size, stop, size) if start < stop else ():
        yield max(multiple, start), min(multiple + size, stop)
