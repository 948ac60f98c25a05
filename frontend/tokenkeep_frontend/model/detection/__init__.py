"""Detects a model's formats, by finding the parsers that read back the turns that its template renders."""
