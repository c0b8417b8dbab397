from nnrmt.data.tables import _EXACT_ROUNDING as EXACT_ROUNDING

__all__ = ["EXACT_ROUNDING"]
