"""Public Lightning packages, each trained as its own manual shows, for `check_projects.py`.

A recipe gets the arguments of a Trainer, and returns the Trainer and anything else to compare.
"""
