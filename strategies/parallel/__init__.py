"""The mesh, and what each of its axes does to weights and gradients."""
