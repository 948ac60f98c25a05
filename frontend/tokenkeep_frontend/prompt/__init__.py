"""From a conversation to its prompt, by the model's chat template. `build.py` is the way in."""
