"""The limits that no flag changes, as docs/reference/server.md has them."""

JSON_DEPTH = 128
JSON_CONTAINERS = 2_000_000
CHOICES = 1024
STOPS = 64
STOP_BYTES = 1024
ALTERNATIVES = 128
HEADER_BYTES = 64 << 10
IMAGES = 256
IMAGE_BYTES = 20 << 20
