"""What a streamed token costs."""
