"""Tensors that are split over the ranks of an axis, and that code can use as if they were whole."""
