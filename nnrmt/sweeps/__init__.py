"""Sweeps that can be resumed, and summed up from the disk alone."""
