"""The Strategy classes: Lightning's hooks on one side, and the runtime on the other."""
