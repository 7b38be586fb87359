"""Instruments for time, memory and the network, which the timeline and the planner use."""
