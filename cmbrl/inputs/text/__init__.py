"""Turn free text into a few numbers, by a sentence encoder and by word counts."""
