"""How a text is cut into words."""

TOKENS = r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\S"
"""Words, punctuation marks, and single characters of Chinese and Japanese, which have no spaces."""
