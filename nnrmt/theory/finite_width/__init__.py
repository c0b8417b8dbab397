"""The kernels of a chain of dense layers at their real width, by deterministic equivalents.

docs/finite_width.md states the equations. Whatever fails a check raises a `Refusal`.
"""
