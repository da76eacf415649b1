"""Every parameter, typed and defined once."""
