"""The process that the user started. It never imports the user's code, nor torch on one machine."""
