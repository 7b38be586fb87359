"""How many stages a pipeline has and where they go, and the rules for that. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from shoal.strategies.errors import ShoalError, not_a_choice, plural
from shoal.strategies.options import check_chunks

Schedule = Literal["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"]
Balance = Literal["auto"] | Sequence[int]

_CHUNKS_PER_RANK = 4  # by default: enough to keep a rank busy four fifths of the time
# How many stages a schedule puts on each rank: at least (and by default), and at most.
_STAGES_PER_RANK: dict[str, tuple[int, int | None]] = {
    "auto": (1, None),
    "gpipe": (1, 1),
    "1f1b": (1, 1),
    "interleaved": (2, None),
    "zero_bubble": (1, None),
    "zbv": (2, 2),
}


@dataclass(frozen=True)
class Layout:
    """The shape of a pipeline job. `chunks` is the number of micro-batches."""

    schedule: str
    ranks: int  # in one pipeline
    stages_per_rank: int
    replicas: int
    chunks: int

    @property
    def stages(self) -> int:
        return self.ranks * self.stages_per_rank

    def rank_of(self, stage: int) -> int:
        """The pipeline rank that holds `stage`: round-robin, or out and back in a V under ZBV."""
        if self.schedule == "zbv":
            return min(stage, self.stages - 1 - stage)
        return stage % self.ranks


def as_override(counts: Sequence[int]) -> str:
    """Formats a list as a command-line override's value, such as `[3,2]`."""
    return f"[{','.join(map(str, counts))}]"


def even_balance(layers: int, stages: int) -> list[int]:
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]


def check_settings(schedule: str, balance: object, stages: object, prefix: str = "") -> None:
    """Runs the checks that need neither the model nor the devices."""
    if schedule not in get_args(Schedule):
        raise not_a_choice("schedule", schedule, get_args(Schedule))
    if stages is not None and (not isinstance(stages, int) or stages < 1):
        raise ShoalError(
            f"{prefix}stages={stages} is not a whole number of 1 or more.\nTry {prefix}stages=2."
        )
    is_list = isinstance(balance, Sequence) and len(balance) > 0
    if balance != "auto" and not (is_list and all(isinstance(n, int) and n > 0 for n in balance)):  # type: ignore[attr-defined]
        raise ShoalError(
            f"{prefix}balance={balance} is not a list of layer counts, each 1 or more.\n"
            f"Try {prefix}balance=auto."
        )


def plan_layout(
    *,
    world_size: int,
    layers: int,
    batch_size: int | None,
    chunks: int | None,
    schedule: str,
    balance: Balance,
    stages: int | None,
    in_config: bool = False,
    layers_known: bool = True,
    per_stage: int = 1,
) -> Layout:
    """Fills in the defaults, or raises an error that says which settings conflict.

    `in_config` words the messages with the config's keys instead of the arguments' names. Unless
    `layers_known`, `layers` is only the number of blocks, and their calls are checked later.
    `per_stage` ranks share each stage's weights and tokens, and count as one here.
    """
    prefix, devices, batch_key = ("", "devices", "batch_size")
    if in_config:
        prefix, devices, batch_key = ("strategy.", "trainer.devices", "data.batch_size")
    check_settings(schedule, balance, stages, prefix)
    (least, most), world_size = _STAGES_PER_RANK[schedule], world_size // per_stage
    divisors = [n for n in range(world_size, 0, -1) if world_size % n == 0]
    possible = [n for n in divisors if n * least <= layers]

    ranks = stages or ((possible or [1])[0] if layers_known else world_size)
    if ranks * least > layers and layers_known:
        need = f"{prefix}stages={ranks}"
        if least > 1:
            need = (
                f"schedule={schedule} puts {least} stages on each of {plural(ranks, 'rank')}: that"
            )
        fit = layers // least
        fixes = [f"{prefix}stages={fit} {devices}={fit * per_stage}"] if fit else []
        fixes += ["schedule=1f1b"] if least > 1 and ranks <= layers else []
        raise ShoalError(
            f"{need} is more than the {plural(layers, 'layer')} of the model.\n"
            f"Try {', or '.join([*fixes, 'a deeper model'])}."
        )
    if world_size % ranks:
        fewer = next(n for n in divisors if n < ranks)
        unit = "rank" if per_stage == 1 else f"{per_stage}-rank group"
        raise ShoalError(
            f"{prefix}stages={ranks} does not divide the {plural(world_size, unit)} of this job."
            f"\nTry {devices}={ranks * per_stage}, or {prefix}stages={fewer}."
        )

    per_rank = least
    if not isinstance(balance, str):
        given = f"{prefix}balance={as_override(balance)}"
        even = as_override(even_balance(layers, ranks * least))
        fix = f"Try {f'{prefix}balance={even}, or ' * layers_known}{prefix}balance=auto."
        if sum(balance) != layers and layers_known:
            raise ShoalError(
                f"{given} adds up to {sum(balance)}, but the model has "
                f"{plural(layers, 'layer')}.\n{fix}"
            )
        per_rank, left_over = divmod(len(balance), ranks)
        if left_over or not least <= per_rank <= (most or per_rank):
            counts = f"{ranks * least}" + ("" if most else f", {ranks * (least + 1)}, ...")
            raise ShoalError(
                f"{given} makes {plural(len(balance), 'stage')}, but schedule={schedule} on "
                f"{plural(ranks, 'rank')} takes {counts}.\n{fix}".replace("....", "...")
            )

    replicas = world_size // ranks
    if chunks is None:
        chunks = 1 if ranks == 1 else _CHUNKS_PER_RANK * ranks
        if batch_size is not None:
            chunks = max(1, min(chunks, batch_size // replicas))
    check_chunks(chunks, batch_size, replicas, batch_key)
    if schedule == "auto":
        schedule = "1f1b" if ranks * per_rank == 1 else "zero_bubble"
    return Layout(schedule, ranks, per_rank, replicas, chunks)
