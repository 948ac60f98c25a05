"""The dialects. Each reads a body as an `Ask`, and encodes deltas and turns as its own replies."""
