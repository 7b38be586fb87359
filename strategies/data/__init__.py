"""Which samples a rank loads, and where a batch has them."""
