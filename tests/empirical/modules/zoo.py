"""Moved."""

from tests.empirical.zoo import *  # noqa: F403
