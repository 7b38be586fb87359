"""Sweeps: assigns each job its folder, and reports on the runs. Imports no torch."""
