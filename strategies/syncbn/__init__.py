"""BatchNorm over the samples of several ranks, on CPUs as well as on CUDA."""
