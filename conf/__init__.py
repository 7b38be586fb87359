"""The config groups, as a package so that Hydra finds them in an installed Shoal."""
