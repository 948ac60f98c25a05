"""What episodes cost on PostgreSQL, beside SQLite: `python -m benchmarks.stores`."""
