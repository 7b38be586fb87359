"""Pipeline parallelism for Lightning, on `torch.distributed.pipelining`."""
