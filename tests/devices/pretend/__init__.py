"""A pretend GPU: the CPU's arithmetic, under a GPU's rules about where tensors live.

A test that is marked `cuda` or `mps` runs under it where there is no real one. A test that needs
a particular machine asks for it, as in `with pretend_gpu(memory=1e6, count=2)`.
docs/devices.md says what it can and cannot show.
"""

from tests.devices.pretend.runtime import pretend_gpu

__all__ = ["pretend_gpu"]
