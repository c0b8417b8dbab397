from nnrmt.tracing.inputs import Selection, chosen, layer_of  # noqa: F401
