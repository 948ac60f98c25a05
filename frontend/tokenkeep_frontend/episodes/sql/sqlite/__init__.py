"""A SQLite file, for the workers of one host."""
