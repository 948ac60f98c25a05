"""Lays out what an OpenAI-compatible server really sent, and finds what is missing from it."""
