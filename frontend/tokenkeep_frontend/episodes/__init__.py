"""Episodes: a harness's requests, kept as a tree of turns whose tokens extend each other exactly."""
