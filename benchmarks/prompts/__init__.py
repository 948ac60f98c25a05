"""What a request costs when its prompt is long and its reply is short, as an agent's is."""
