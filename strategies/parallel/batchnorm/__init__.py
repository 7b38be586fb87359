"""BatchNorm over micro-batches and over ranks (SyncBatchNorm), on CPUs as well as on CUDA."""
