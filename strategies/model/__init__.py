"""What the strategies do with a model: find and run its blocks, defer its weights, recompute."""
