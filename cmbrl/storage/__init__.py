"""Results on disk: how they are written, whose they are, and how old ones are upgraded."""
