"""Ranks that exchange objects, while any unpickling is noted."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.messages import objects
from shoal.trainer.checkpoints import tensor_store


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched").absolute(),)


def exchange():
    rank, world, unpickled = dist.get_rank(), dist.group.WORLD, []
    rows = distribute_tensor(torch.arange(5.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    sys.addaudithook(lambda name, what: name == "pickle.find_class" and unpickled.append(what))
    own = {"rank": rank, "values": torch.arange(rank * 3)}
    results = {
        "all": objects.all_gather_object(own, world),
        "gathered": objects.gather_object(rank * "x", world),
        "broadcast": objects.broadcast_object(range(rank), 1, world),
    }
    tensor_store.write({"rows": rows, f"own{rank}": torch.tensor(rank)}, Path("saved"), world)
    if rank:
        attack = objects.as_tensor(pickle.dumps(Touches()))
        dist.send(torch.tensor([len(attack)]), 0)
        dist.send(attack, 0)
    else:
        try:
            objects.receive_object(1, world)
        except ShoalError as error:
            results["refusal"] = str(error)
    results |= {"unpickled": list(unpickled), "touched": Path("touched").exists()}
    dist.barrier()
    return results | {
        "saved": {k: t.tolist() for k, t in tensor_store.Reader(Path("saved")).items()}
    }
