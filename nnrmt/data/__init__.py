"""Inputs and labels: drawn or read, split, and preprocessed."""
