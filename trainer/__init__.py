"""The command line, and everything between a config and a finished run."""
