"""Data sets, and the loaders that batch them."""
