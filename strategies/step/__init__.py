"""One step's data and results: batches, micro-batches, losses and metrics, and seeds."""
