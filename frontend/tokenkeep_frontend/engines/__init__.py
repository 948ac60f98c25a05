"""Engines turn prompt IDs and sampling settings into steps."""
