"""Fitting a conversation to what its template can show."""
