import multiprocessing
def process_context():
    c = multiprocessing.get_context("forkserver")
    c.set_forkserver_preload(["lightning", "torch._dynamo", "torch.distributed.pipelining"])
    return c
