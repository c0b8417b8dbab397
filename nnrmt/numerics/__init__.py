"""Numerical tools that know nothing of networks: checks, randomness, quadrature, operators."""
