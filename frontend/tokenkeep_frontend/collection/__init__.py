"""Collecting datasets, and watching them grow. docs/collecting.md describes the files."""
