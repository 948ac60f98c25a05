"""The limits that no flag changes. docs/deployment.md lists them."""

JSON_DEPTH = 128
CHOICES = 1024
STOPS = 64
STOP_BYTES = 1024
ALTERNATIVES = 128
SCORED_TOKENS = 1024
HEADER_BYTES = 64 << 10
IMAGES = 256
IMAGE_BYTES = 20 << 20
