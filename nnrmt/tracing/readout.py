from nnrmt.tracing.capture import Features, Readout  # noqa: F401
