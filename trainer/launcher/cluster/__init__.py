"""Jobs whose launchers are started by torchrun, by SLURM or by hand, on one machine or more.

Launcher 0 is the leader, and the others are followers. They communicate through a `TCPStore`.
"""
