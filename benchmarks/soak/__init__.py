"""The soak: `python -m benchmarks.soak`. Start at `run.py`, or at `cluster.py` for its PostgreSQL mode."""
