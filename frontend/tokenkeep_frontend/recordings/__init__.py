"""Writing recordings, and playing them back."""
