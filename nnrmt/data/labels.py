from nnrmt.numerics.labels import accuracy

__all__ = ["accuracy"]
