from nnrmt.numerics.torch_internals import *  # noqa: F403
