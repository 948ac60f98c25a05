"""Large work, done a little at a time."""
