"""The views of a run, an episode, a row and a reply, and the checks for what a server lost from a reply."""
