"""Sweeps: which folder each job gets, and the report over them. Imports no torch."""
