"""What a trainer can have for each token beside its logprobs: how each is read, shown and stored."""
