"""Every config key that Shoal itself reads: its type, default, description and rule on resuming.

This is the only place that states them. Hydra's defaults, `--help` and docs/keys.md come from here.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from shoal.strategies.options import CheckpointMode, Reduce, Servers, ShardMode
from shoal.strategies.parallel.layout import Schedule
from shoal.trainer.config.keys import Key, OnResume, OpenSection, Section, declared_keys, key

Node = dict[str, Any]  # a `_target_` and its arguments, which `components` checks
Precision = Literal["32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed"]

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Limit = Annotated[int, Field(ge=-1)]  # Lightning reads -1 as no limit


DEFAULT_STEPS = 150
DEFAULT_CPU_RANKS = 2

_QUIET, _FIXED, _SPLIT = OnResume.QUIET, OnResume.FIXED, OnResume.SPLIT
_LIMIT, _LAUNCH = OnResume.LIMIT, OnResume.LAUNCH


class StrategyConfig(OpenSection):
    """Every strategy has all of these keys, so that one sweep can mix strategies."""

    name: str = key(..., "Set by the option of the group `strategy`.")
    stages: Count | None = key(None, "Ranks in one pipeline; by default as many as possible.")
    balance: Literal["auto"] | list[Count] = key("auto", "Layers in each stage, such as [6,4].")
    blocks: str | list[str] | None = key(
        None, "Names or patterns of the modules to cut, checkpoint and shard at; by default found."
    )
    shard: ShardMode = key("none", "What the replicas share out: none, optimizer or all.")
    shard_group_size: Count | None = key(None, "How many share out one copy; by default all.")
    tensor_parallel: Count = key(1, "How many ranks split each block's weights.")
    context_parallel: Count = key(1, "How many ranks split each sample's tokens.")
    fixed_shapes: bool = key(True, "Either value works for any model: each step finds its shapes.")
    sync_bn: bool = key(True, "BatchNorm takes its statistics over the replicas.")
    sync_bn_group_size: Count | None = key(None, "Over how many replicas; by default all.")
    reduce: Reduce = key("allreduce", "How replicas sum gradients: allreduce or herring.")
    servers: Servers = key("per_device", "Herring's servers: per_device, per_machine or dedicated.")
    server_nodes: Count | None = key(None, "How many machines, the last, are dedicated servers.")
    ranks_per_machine: Count | Annotated[list[Count], Field(min_length=1)] | None = key(
        None, "For Herring, one count or one for each machine; by default found."
    )
    wire_dtype: Literal["bfloat16", "float32"] | None = key(
        None, "What Herring sends between machines: bfloat16 or float32."
    )
    timeout_s: Annotated[float, Field(gt=0)] = key(1800, "How long a rank waits for another.")

    @property
    def ranks_per_stage(self) -> int:
        """In one replica."""
        return self.tensor_parallel * self.context_parallel

    def axes(self) -> dict[str, int]:
        """Those two keys, where they are not 1."""
        sizes = {key: getattr(self, key) for key in ("tensor_parallel", "context_parallel")}
        return {f"strategy.{key}": size for key, size in sizes.items() if size > 1}


class DataConfig(OpenSection):
    """How samples are batched. Further keys are the arguments of `data._target_`."""

    batch_size: Count = key(32, "Samples in one batch, over all ranks.", _FIXED)
    val_batch_size: Count | None = key(None, "The same in validation; by default batch_size.")
    num_workers: Whole = key(0, "Loader processes for each rank.", _QUIET, per_machine=True)
    shuffle: bool = key(True, "Each epoch has an order of its own.", _FIXED)
    drop_last: bool = key(False, "Leaves out an epoch's last batch if it is short.", _FIXED)
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = key(
        0.1, "Held out when there is no separate validation data."
    )
    hold_out_by: Literal["content", "position"] = key(
        "content", "position holds out the end of a text, or a seeded draw of the samples."
    )
    val: Node | None = key(None, "A _target_ that gives separate validation data.")


class TrainerConfig(Section):
    """The arguments of `lightning.Trainer`, under their own names."""

    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = key("auto", "cuda if there is a GPU.")
    devices: Literal["auto", -1] | Count | Annotated[list[Whole], Field(min_length=1)] = key(
        "auto",
        f"Ranks on a machine; by default every GPU, or {DEFAULT_CPU_RANKS} CPU processes.",
        _SPLIT,
        per_machine=True,
    )
    num_nodes: Count = key(1, "Machines, if neither torchrun nor SLURM says so.", _LAUNCH)
    precision: Precision = key(
        "32-true", "Or bf16-mixed or 16-mixed (mixed precision), bf16-true, 64-true."
    )
    max_steps: Count | Literal[-1] | None = key(
        None, f"Optimizer steps. With no limit {DEFAULT_STEPS}, or in fine-tuning an epoch.", _LIMIT
    )
    max_epochs: Count | Literal[-1] | None = key(None, "Passes over the data.", _LIMIT)
    max_time: Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | None = key(
        None, "DD:HH:MM:SS. As the only limit, it needs scheduler=constant."
    )
    min_steps: Whole | None = key(None, "Steps before a callback may stop the run.")
    min_epochs: Whole | None = key(None, "Epochs before a callback may stop the run.")
    accumulate_grad_batches: Count = key(1, "Gradient accumulation: batches in a step.", _FIXED)
    gradient_clip_val: Annotated[float, Field(ge=0)] | None = key(
        None, "Clips the gradients; in fine-tuning at 1 by default. 0 does not."
    )
    gradient_clip_algorithm: Literal["norm", "value"] = key(
        "norm", "By the whole model's norm, or by value."
    )
    val_check_interval: Count | Annotated[float, Field(gt=0, le=1)] | None = key(
        None, "Batches between validations, across epochs; or a share of an epoch."
    )
    check_val_every_n_epoch: Count | None = key(1, "Epochs between validations.")
    num_sanity_val_steps: Limit = key(0, "Validation batches before training; -1 for all.")
    limit_train_batches: Count | Annotated[float, Field(gt=0, le=1)] | None = key(
        None, "Batches in an epoch, as a count or a share."
    )
    limit_val_batches: Whole | Share | None = key(
        None, "The same in validation. Unless it is 0, a run ends with one."
    )
    log_every_n_steps: Count = key(10, "The first and last steps are logged too.")
    enable_progress_bar: bool = key(True, "Shows the steps on the terminal.")
    fast_dev_run: bool | Whole = key(False, "Runs only one batch, or so many.")
    deterministic: bool | Literal["warn"] | None = key(None, "Allows only deterministic kernels.")
    benchmark: bool | None = key(None, "Lets cuDNN time its kernels, and take the fastest.")
    detect_anomaly: bool = key(False, "Finds the operation whose gradient is NaN.")
    inference_mode: bool = key(True, "Validates under inference_mode, and not no_grad.")
    profiler: Literal["pytorch", "simple", "advanced"] | None = key(
        None, "pytorch, simple or advanced. It writes to profile/ in run_dir.", _LAUNCH
    )


class LoraConfig(Section):
    rank: Count | None = key(None, "Turns LoRA on: only adapters of this rank are trained.", _FIXED)
    alpha: Annotated[float, Field(gt=0)] | None = key(
        None, "They are scaled by alpha / rank; by default 2.", _FIXED
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = key(0.0, "On an adapter's input.")
    targets: str | list[str] | None = key(
        None, "Patterns of the layers to adapt; by default all linear ones but the head.", _FIXED
    )
    also_train: str | list[str] | None = key(
        None, "Patterns of parameters to train in full, as a new head is anyway.", _FIXED
    )


class PlanConfig(Section):
    link: str | None = key(None, "The network's rate, such as 10Gbit/s; by default measured.")
    latency_s: Annotated[float, Field(ge=0)] | None = key(None, "Of a message on that link.")
    seconds: Annotated[float, Field(gt=0)] | None = key(None, "To spend on timing the layers.")
    device: Literal["A100", "H100", "H200"] | None = key(
        None, "Has shoal plan estimate for that GPU on paper, and measure nothing."
    )
    top: Count = key(10, "Rows that shoal plan prints.")
    file: str | None = key(None, "Where shoal plan writes every prediction, as JSON.")


class VerifyConfig(Section):
    steps: Count = key(3, "Optimizer steps that shoal verify compares.")
    tolerance: Annotated[float, Field(gt=0)] | None = key(
        None, "Of each tensor's relative difference; 1e-6, or in float32 1e-3."
    )
    against: Literal["auto", "process", "split"] = key(
        "auto", "One plain process, or another split; auto takes the first if the model fits."
    )
    float64: bool = key(True, "false runs in float32, which takes half the memory.")


class Config(Section):
    model: Node = key(..., "The network.")
    task: Node = key(..., "The loss and the metrics.")
    data: DataConfig = key(..., "The data, and how it is batched.")
    strategy: StrategyConfig = key(..., "How the work is split over the ranks.", _SPLIT)
    optimizer: Node = key(..., "The optimizer.")
    scheduler: Node = key(..., "The learning-rate schedule.")
    trainer: TrainerConfig = key(..., "Lightning's Trainer.")
    callbacks: dict[str, Node] = key({}, "Lightning callbacks, by a name of your choice.")
    logger: dict[str, Node] = key({}, "Lightning loggers, by a name of your choice.")
    freeze: str | list[str] | None = key(None, "Patterns of the parameters that are not trained.")
    lora: LoraConfig = key(LoraConfig(), "Low-rank adaptation.")
    param_groups: list[dict[str, Any]] | None = key(
        None, "The optimizer's settings by pattern, as in [{match:head,lr:1e-3}]."
    )
    decay_norms_and_biases: bool = key(True, "false exempts them from weight decay.")
    monitor: str = key("val_loss", "The metric that picks checkpoints/best.")
    monitor_mode: Literal["auto", "min", "max"] = key(
        "auto", "Whether its min or max is best; by default by its name."
    )
    chunks: Count | Literal["auto"] | None = key(
        None, "Micro-batches in a batch, or auto; 1, or in a pipeline 4 for each rank.", _SPLIT
    )
    checkpoint: Literal[CheckpointMode, "auto"] = key(
        "never", "Activation checkpointing: always, except_last, selective, never or auto.", _SPLIT
    )
    schedule: Schedule = key(
        "auto", "Of a pipeline: auto, gpipe, 1f1b, interleaved, zero_bubble or zbv.", _SPLIT
    )
    compile: bool = key(False, "Runs each block through torch.compile.", _SPLIT)
    memory_limit: str | int | float | None = key(
        None, "On each rank's tensors, such as 2GiB, for the planner to keep to.", _QUIET
    )
    plan: PlanConfig = key(PlanConfig(), "The planner.", _QUIET)
    verify: VerifyConfig = key(VerifyConfig(), "The comparison with one process.", _QUIET)
    matmul_precision: Literal["highest", "high", "medium"] = key(
        "highest", "high lets a GPU use TF32 for float32 matrices and convolutions."
    )
    peak_flops: Annotated[float, Field(gt=0)] | None = key(
        None, "One device's peak FLOP/s, to show the share in use; known for some GPUs.", _LAUNCH
    )
    timeline: bool = key(False, "Records what each rank does in a few steps.", _LAUNCH)
    timeline_steps: Count = key(3, "How many steps.", _QUIET)
    objective: str | list[str] | None = key(
        None, "The figure that a job returns to a sweeper; by default its loss.", _LAUNCH
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = key(
        0, "Of the weights, the order of the data, and dropout.", _FIXED
    )
    # Under SLURM or resume=auto, the command sets a name that a restart finds again.
    run_dir: str = key(
        "runs/${oc.env:SHOAL_RUN_NAME,${now:%Y-%m-%d_%H-%M-%S}}", "The run's folder.", _LAUNCH
    )
    save_every_n_steps: Whole | None = key(
        1000, "A run also saves at its end, at a stop, and at its best validation."
    )
    keep_checkpoints: Whole = key(3, "The newest so many, and the best. 0 saves none.")
    save_in_background: bool = key(
        True, "Writes a copy of the state while training goes on, if memory allows.", _QUIET
    )
    save_retry_s: Annotated[float, Field(ge=0)] = key(
        60, "How long a save waits for room on a full disk.", _QUIET
    )
    resume: str | None = key(
        None, "A run or a checkpoint to continue; or auto, for what is in run_dir.", _LAUNCH
    )
    init_from: str | None = key(None, "A safetensors file or a run to take weights from.", _QUIET)
    revisions: list[str] = key(
        [], "Of hub models, as NAME@BRANCH:COMMIT. A run adds each when it first loads it.", _QUIET
    )
    in_process: bool = key(False, "Runs one device in this process, for debuggers.", _LAUNCH)
    trust_checkpoint: bool = key(False, "Lets a saved config call any code.", _LAUNCH)


KEYS = dict(declared_keys(Config)) | {
    # These are not fields, since a component's own signature gives their types and defaults.
    "model._target_": Key("The class or function that builds the model.", _FIXED),
    "optimizer._target_": Key("The optimizer's class.", _FIXED),
    "data.cache_dir": Key("Where data is cached.", _QUIET, per_machine=True, is_text=True),
}
# The keys of `data` that say how any data set is batched.
LOADER_KEYS = tuple(name for name in DataConfig.model_fields if name != "val")
