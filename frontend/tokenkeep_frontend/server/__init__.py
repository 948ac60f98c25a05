"""Serving the routes over HTTP."""
