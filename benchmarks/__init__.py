"""Accuracy and speed against baselines, on public data. Run each module as `python -m benchmarks.NAME`."""
