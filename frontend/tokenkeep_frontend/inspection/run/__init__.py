"""What `tokenkeep episodes` shows of a whole run."""
