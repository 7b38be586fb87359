"""Tensor parallelism: which weights to split, and how a rank holds its parts of them."""
