"""A job whose launchers were started by torchrun, by SLURM or by hand, on one machine or more."""
