"""A PostgreSQL database, for the workers of many hosts."""
