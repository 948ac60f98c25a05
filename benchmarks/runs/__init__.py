"""What `tokenkeep episodes` costs on a large store."""
