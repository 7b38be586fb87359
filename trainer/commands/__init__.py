"""The commands that use a run's result."""
