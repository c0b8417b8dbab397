"""nnrmt."""
