"""Moved."""

from tests.empirical.oracle import *  # noqa: F403
