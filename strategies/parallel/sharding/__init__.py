"""Sharding over the replicas: of the optimizer's state, or of the weights and gradients too."""
