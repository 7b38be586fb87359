"""What the strategies do with a model: deferred initialisation and activation checkpointing."""
