"""The invariance check, the search for a shortcut, and its removal, for any learner."""
