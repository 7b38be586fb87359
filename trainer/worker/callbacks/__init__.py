"""The Lightning callbacks through which a rank measures, plans, saves and restores."""
