"""The new domain: an audit of its rows, and adaptation to them. `fit` never sees either."""
