"""The soak: `python -m benchmarks.soak`. Start at `run.py`."""
