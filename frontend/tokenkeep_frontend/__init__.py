"""The server and the commands. Their flags and routes are public; the names in this package are not."""
