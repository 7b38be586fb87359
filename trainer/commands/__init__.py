"""The commands, and the code that they share.

A command's module has a `main` that runs it. Its docstring is the `--help` text, except for
`train`, whose help is Hydra's.
"""
