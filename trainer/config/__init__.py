"""The config's keys, and the way from a command line to checked values. Imports no torch."""
