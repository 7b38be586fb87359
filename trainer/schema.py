"""The type of every config key that Shoal itself reads, and the wording for a wrong one."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shoal.strategies.errors import ShoalError, closest, not_a_choice
from shoal.strategies.options import CheckpointMode, Reduce, Servers, check_chunks, check_precision
from shoal.strategies.pipeline.layout import Schedule, check_settings
from shoal.trainer import units

Node = dict[str, Any]  # a `_target_` and its arguments, which `components` checks
Precision = Literal["32-true", "64-true", "bf16-mixed", "bf16-true"]

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Limit = Annotated[int, Field(ge=-1)]  # Lightning reads -1 as no limit

_PRECISION_NAMES = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed"}
_DTYPE_NAMES = {"bf16": "bfloat16", "fp32": "float32"}
_NOT_PASSED_ON = {
    "strategy": "strategy=ddp",
    "sync_batchnorm": "strategy=ddp_syncbn",
    "default_root_dir": "run_dir=FOLDER",
    "logger": "logger=none",
    "overfit_batches": "trainer.limit_train_batches=1 data.shuffle=false",
    **dict.fromkeys(("plugins", "barebones", "use_distributed_sampler"), ""),
    **dict.fromkeys(("enable_checkpointing", "enable_model_summary"), ""),
    "reload_dataloaders_every_n_epochs": "",
}
_KINDS = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a group of keys",
    "model_type": "a group of keys",
}
_BOUNDS = {"ge": "{} or more", "gt": "more than {}", "le": "{} at most", "lt": "less than {}"}


class _Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StrategyConfig(_Section):
    name: Literal["single", "pipe", "ddp", "ddp_syncbn", "ddp_herring"]
    stages: Count | None = None
    balance: Literal["auto"] | list[Count] = "auto"
    fixed_shapes: bool = True
    sync_bn: bool = False
    sync_bn_group_size: Count | None = None
    reduce: Reduce = "allreduce"
    servers: Servers = "per_device"
    ranks_per_machine: Count | Annotated[list[Count], Field(min_length=1)] | None = None
    wire_dtype: Literal["bfloat16", "float32"] | None = None
    timeout_s: Annotated[float, Field(gt=0)] = 1800


class DataConfig(_Section):
    """How samples are batched. Further keys are the arguments of `data._target_`."""

    model_config = ConfigDict(extra="allow")

    batch_size: Count = 32
    val_batch_size: Count | None = None
    num_workers: Whole = 0
    shuffle: bool = True
    drop_last: bool = False
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    val: Node | None = None

    @property
    def node(self) -> Node:
        assert self.model_extra is not None
        return self.model_extra


class TrainerConfig(_Section):
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    devices: Literal["auto", -1] | Count | Annotated[list[Whole], Field(min_length=1)] = "auto"
    num_nodes: Count = 1
    precision: Precision = "32-true"
    max_steps: Count | Literal[-1] | None = None
    max_epochs: Count | Literal[-1] | None = None
    max_time: Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | None = None
    min_steps: Whole | None = None
    min_epochs: Whole | None = None
    accumulate_grad_batches: Count = 1
    gradient_clip_val: Annotated[float, Field(ge=0)] | None = None
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    val_check_interval: Count | Annotated[float, Field(gt=0, le=1)] | None = None
    check_val_every_n_epoch: Count | None = 1
    num_sanity_val_steps: Limit = 0
    limit_train_batches: Count | Annotated[float, Field(gt=0, le=1)] | None = None
    limit_val_batches: Whole | Share | None = None
    log_every_n_steps: Count = 10
    enable_progress_bar: bool = True
    fast_dev_run: bool | Whole = False
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    detect_anomaly: bool = False
    inference_mode: bool = True
    profiler: Literal["pytorch", "simple", "advanced"] | None = None


class PlanConfig(_Section):
    link: str | None = None
    latency_s: Annotated[float, Field(ge=0)] | None = None
    seconds: Annotated[float, Field(gt=0)] | None = None
    top: Count = 10
    file: str | None = None


class Config(_Section):
    model: Node
    task: Node
    data: DataConfig
    strategy: StrategyConfig
    optimizer: Node
    scheduler: Node
    trainer: TrainerConfig
    callbacks: dict[str, Node] = {}
    logger: dict[str, Node] = {}
    chunks: Count | Literal["auto"] | None = None
    checkpoint: Literal[CheckpointMode, "auto"] = "never"
    schedule: Schedule = "auto"
    memory_limit: str | int | float | None = None
    plan: PlanConfig = PlanConfig()
    matmul_precision: Literal["highest", "high", "medium"] = "highest"
    timeline: bool = False
    timeline_steps: Count = 3
    objective: str | list[str] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    run_dir: str
    save_every_n_steps: Whole | None = 1000
    keep_checkpoints: Whole = 3
    resume: str | None = None
    init_from: str | None = None
    trust_checkpoint: bool = False


def as_text(value: Any) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


def wrong_value(key: str, value: Any, errors: Sequence[Any], example: Any = None) -> ShoalError:
    """Words pydantic's complaints about one value, which are one for each type that it may have."""
    wanted, choices = [], []
    for error in errors:
        context = error.get("ctx", {})
        if error["type"] == "literal_error":
            choices += context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        elif error["type"] == "string_pattern_mismatch":
            wanted.append("DD:HH:MM:SS")
        else:
            bounds = [text.format(f"{context[n]:g}") for n, text in _BOUNDS.items() if n in context]
            wanted += bounds or [_KINDS.get(error["type"], error["msg"].split("should be ")[-1])]
    if choices and not wanted:
        return not_a_choice(key, as_text(value), choices)
    wanted = list(dict.fromkeys([*wanted, *choices]))
    fix = (
        f"Try {key}={as_text(example)}."
        if example is not None
        else f"Change {key}, or leave it out."
    )
    return ShoalError(f"{key}={as_text(value)} must be {', or '.join(wanted)}.\n{fix}")


def unsupported(key: str) -> str | None:
    """A message if the key is an argument of Lightning's Trainer that Shoal does not pass on."""
    if (
        not key.startswith("trainer.")
        or (name := key.removeprefix("trainer.")) not in _NOT_PASSED_ON
    ):
        return None
    fix = f"Try {_NOT_PASSED_ON[name]}." if _NOT_PASSED_ON[name] else "Leave it out."
    return f"{key} is a setting of Lightning's that Shoal does not take.\n{fix}"


def _explain(failure: ValidationError, values: dict[str, Any]) -> ShoalError:
    first = failure.errors()[0]
    section: Any = Config
    path = [str(first["loc"][0])]
    inner = getattr(Config.model_fields.get(path[0]), "annotation", None)
    if len(first["loc"]) > 1 and isinstance(inner, type) and issubclass(inner, _Section):
        section, values, path = inner, values[path[0]], [*path, str(first["loc"][1])]
    key, name = ".".join(path), path[-1]
    if first["type"] == "missing":
        return ShoalError(f"The config has no {key}.\nSet it, or do not remove it.")
    if first["type"] == "extra_forbidden":
        if message := unsupported(key):
            return ShoalError(message)
        guess = closest(name, section.model_fields)
        fix = f"{key.removesuffix(name)}{guess}={as_text(values[name])}" if guess else "without it"
        return ShoalError(f"{key} is not a config key.\nTry {fix}.")
    errors = [error for error in failure.errors() if list(error["loc"][: len(path)]) == path]
    field = section.model_fields[name]
    return wrong_value(key, values[name], errors, None if field.is_required() else field.default)


def parse(values: dict[str, Any]) -> Config:
    """Checks everything that can be checked without importing torch."""
    trainer, strategy = values.get("trainer"), values.get("strategy")
    # The strategies have their own words for these.
    chunks = None if values.get("chunks") == "auto" else values.get("chunks")
    check_chunks(chunks)
    if values.get("memory_limit") is not None:
        units.bytes_in(values["memory_limit"])
    if isinstance(plan := values.get("plan"), dict) and plan.get("link") is not None:
        units.bytes_per_s(plan["link"])
    if isinstance(trainer, dict) and "precision" in trainer:
        check_precision(trainer["precision"], "trainer.precision")
        precision = str(trainer["precision"])
        trainer["precision"] = _PRECISION_NAMES.get(precision, precision)
    if isinstance(strategy, dict):
        if str(strategy.get("wire_dtype")) in _DTYPE_NAMES:
            strategy["wire_dtype"] = _DTYPE_NAMES[strategy["wire_dtype"]]
        balance, stages = strategy.get("balance", "auto"), strategy.get("stages")
        check_settings(get_args(Schedule)[0], balance, stages, "strategy.")
    try:
        config = Config.model_validate(values)
    except ValidationError as failure:
        raise _explain(failure, values) from None
    check_chunks(chunks, config.data.batch_size, key="data.batch_size")
    return config
