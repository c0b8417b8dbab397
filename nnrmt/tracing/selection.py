from nnrmt.tracing.function import Select, describe_output, selected  # noqa: F401
