"""Natural shortcuts: whether they are named, and whether words remove them."""
