"""Numerical tools that know nothing of networks: checks, seeds, quadrature and Gram products."""
