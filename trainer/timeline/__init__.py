"""`timeline=true`: what every rank did during a few steps, and how long it waited."""
