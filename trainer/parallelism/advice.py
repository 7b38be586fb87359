"""Says which settings a strategy ignores, and which would lower its memory."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from shoal.strategies.parallel.layout import Layout
from shoal.trainer.config.schema import Config, StrategyConfig
from shoal.trainer.config.values import as_text
from shoal.trainer.parallelism import registry
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.protocol.run_spec import MemoryHints, Placement


def unused_settings(spec: StrategySpec, config: Config) -> Iterator[str]:
    """Yields a notice for each setting that the strategy has no use for."""
    used = ["name", *spec.used_keys(config.strategy)]
    if config.strategy.server_nodes:  # the launcher keeps those machines out of any strategy
        used += ["servers", "server_nodes"]
    unused: dict[str, Any] = {
        f"strategy.{key}": getattr(config.strategy, key)
        for key, field in StrategyConfig.model_fields.items()
        if key not in used and getattr(config.strategy, key) != field.default
    }
    if not spec.pipelined and config.schedule != "auto":
        unused["schedule"] = config.schedule
    devices = config.trainer.devices
    count = len(devices) if isinstance(devices, list) else devices
    if not spec.distributed and count not in ("auto", 1):
        unused["trainer.devices"] = devices
    for key, value in unused.items():
        yield f"{key}={as_text(value)} has no effect under strategy={config.strategy.name}."


def memory_hints(
    spec: StrategySpec,
    config: Config,
    placement: Placement,
    layout: Layout | None,
    model: nn.Module,
) -> MemoryHints:
    """The overrides that would lower a rank's memory, and that the run does not have yet."""
    stages = max(1, placement.ranks // config.strategy.ranks_per_stage)  # at most
    replicas = layout.replicas if layout else stages
    chunks = config.chunks if isinstance(config.chunks, int) else 1
    more_chunks, leaner = (
        min(config.data.batch_size // replicas, 2 * chunks),
        registry.leaner_than(spec, model),
    )
    precision, settings = config.trainer.precision, config.strategy
    may_shard = "shard" in spec.used_keys(settings) and replicas > 1
    for_activations = {
        f"chunks={more_chunks}": more_chunks > chunks,
        "checkpoint=always": config.checkpoint != "always",
        **dict.fromkeys(spec.memory_hints(placement, layout), True),
        "trainer.precision=bf16-mixed": precision == "32-true",
    }
    for_weights = {
        "strategy.shard=optimizer": may_shard and settings.shard == "none",
        f"strategy={registry.SHARDED}": leaner is not None and settings.shard != "all",
        f"strategy={leaner}": leaner is not None and settings.shard != "all",
        f"strategy.stages={stages}": layout is not None and replicas > 1,
        "trainer.precision=bf16-true": precision != "bf16-true",
    }
    return MemoryHints(
        tuple(filter(for_activations.get, for_activations)),
        tuple(filter(for_weights.get, for_weights)),
    )
