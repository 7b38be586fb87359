"""Runs a recorded step: micro-batches, schedules, messages and recomputation."""
