"""Checks that a job gives the result of one process, and finds the cause where it does not."""
