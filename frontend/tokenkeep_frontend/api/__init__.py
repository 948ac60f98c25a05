"""The dialects, one for each API. A dialect reads a request's body as an `Ask`, and encodes the replies."""
