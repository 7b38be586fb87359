"""A module for each command, whose docstring is its `--help` and whose `main` runs it."""
