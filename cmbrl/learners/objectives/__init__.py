"""The losses that the network can be trained with: the methods that the paper compares."""
