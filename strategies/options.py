"""The settings that every strategy has, and their checks. Imports no torch."""

import math
from typing import Any, Literal, get_args

from shoal.strategies.errors import ShoalError, not_a_choice, plural

CheckpointMode = Literal["always", "except_last", "selective", "never"]
Servers = Literal["per_machine", "per_device", "dedicated"]
Reduce = Literal["allreduce", "herring"]
ShardMode = Literal["none", "optimizer", "all"]

MIN_BATCH_NORM_SAMPLES = 8  # with fewer samples at a time, BatchNorm can cost accuracy


def check_servers(servers: str) -> None:
    if servers not in get_args(Servers):
        raise not_a_choice("servers", servers, get_args(Servers))


def check_checkpoint(mode: str) -> None:
    if mode not in get_args(CheckpointMode):
        raise not_a_choice("checkpoint", mode, get_args(CheckpointMode))


def check_shard(
    mode: str, in_pipeline: bool = False, has_herring: bool = False, prefix: str = ""
) -> None:
    key = f"{prefix}shard"
    if mode not in get_args(ShardMode):
        raise not_a_choice(key, mode, get_args(ShardMode))
    if mode == "all" and in_pipeline:
        raise ShoalError(
            f"{key}=all is not offered in a pipeline, where more stages save as much, and send far "
            f"less.\nTry {key}=optimizer, or more {prefix}stages."
        )
    if mode == "all" and has_herring:
        raise ShoalError(
            f"Herring is an all-reduce of whole gradients, which {key}=all never has.\n"
            f"Try {key}=optimizer, or {prefix}reduce=allreduce."
        )


def checkpointed_microbatches(mode: CheckpointMode, chunks: int, exempt: int) -> frozenset[int]:
    """Returns the indices of the micro-batches that use activation checkpointing.

    `exempt` is the one that `except_last` leaves out: the micro-batch whose backward pass comes
    first, and whose activations would therefore be recomputed before any other's.
    """
    every = frozenset(range(chunks))
    return {"except_last": every - {exempt}, "never": frozenset[int]()}.get(mode, every)


def check_chunks(
    chunks: object, batch_size: int | None = None, replicas: int = 1, key: str = "batch_size"
) -> None:
    """Refuses a number of micro-batches that a full batch cannot be split into. None is allowed."""
    if chunks is None:
        return
    if not isinstance(chunks, int) or chunks < 1:
        raise ShoalError(
            f"chunks={chunks} is not a whole number of 1 or more.\n"
            "Try chunks=4, or chunks=1 to leave the batch whole."
        )
    if batch_size is None or chunks <= (samples := batch_size // replicas):
        return
    if not samples:
        raise ShoalError(
            f"{key}={batch_size} has no sample for some of the {replicas} replicas.\n"
            f"Try {key}={chunks * replicas}, or fewer devices."
        )
    where = f"in a batch ({key}={batch_size})"
    if replicas > 1:
        where = f"that each replica gets ({key}={batch_size} over {replicas} replicas)"
    raise ShoalError(
        f"chunks={chunks} is more than the {plural(samples, 'sample')} {where}.\n"
        f"Try chunks={samples}, or {key}={chunks * replicas}."
    )


def check_group_size(size: int | None, replicas: int, key: str = "sync_bn_group_size") -> None:
    """Refuses a group size that does not divide the number of replicas."""
    if size is not None and (size < 1 or replicas % size):
        fits = max(n for n in range(1, max(size, 2)) if replicas % n == 0)
        raise ShoalError(
            f"{key}={size} does not divide the {plural(replicas, 'replica')} of this job.\n"
            f"Try {key}={fits}, or leave it out for one group of all."
        )


def check_axes(tensor: object, context: object, ranks: int | None = None, prefix: str = "") -> int:
    """Returns how many ranks share each stage of a replica. `ranks` are those of the job."""
    sizes: dict[str, Any] = {
        f"{prefix}tensor_parallel": tensor,
        f"{prefix}context_parallel": context,
    }
    for key, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ShoalError(f"{key}={size} is not a whole number of 1 or more.\nTry {key}=2.")
    if ranks is not None and ranks % (together := math.prod(sizes.values())):
        given = {key: size for key, size in sizes.items() if size > 1}
        key, size = max(given.items(), key=lambda item: item[1])
        fewer = [n for n in range(1, size) if ranks % (together // size * n) == 0][-1:]
        fixes = [f"{'trainer.' * bool(prefix)}devices={together}", *(f"{key}={n}" for n in fewer)]
        raise ShoalError(
            f"{' with '.join(f'{key}={size}' for key, size in given.items())} needs a multiple of "
            f"{together} ranks, and this job has {ranks}.\nTry {', or '.join(fixes)}."
        )
    return int(math.prod(sizes.values()))


def check_precision(precision: object, key: str = "precision") -> None:
    if precision == "16-true":
        raise ShoalError(
            f"{key}=16-true is not supported: weights in float16 lose their small updates.\n"
            f"Try {key}=16-mixed, or {key}=bf16-true."
        )


def check_accelerator(name: str) -> None:
    if name == "MPSAccelerator":
        raise ShoalError(
            "Shoal adds up losses and statistics in float64, which Apple's GPUs lack.\n"
            'Try Trainer(accelerator="cpu").'
        )
