"""The untuned defaults on data such as users bring."""
