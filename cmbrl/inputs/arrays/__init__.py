"""Read arrays, tensors and sparse matrices."""
