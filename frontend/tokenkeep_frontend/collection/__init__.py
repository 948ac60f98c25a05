"""Collecting datasets, and watching them grow. docs/reference/datasets.md describes the files."""
