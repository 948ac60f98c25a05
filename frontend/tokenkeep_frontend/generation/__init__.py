"""From what a client asks, in any dialect, to what the model answered: `Ask`, `Plan`, `Choice`, `Turn`."""
