"""From messages to prompt IDs, and to the grammar for what follows them."""
