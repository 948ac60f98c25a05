"""The view of one episode: its samples, why each one branched, and its turns."""
