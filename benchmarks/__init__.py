"""The speed targets, measured: `python -m benchmarks`. See docs/performance.md."""
