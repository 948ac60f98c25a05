"""From text to a model's IDs."""
