"""What the trainer asks of a strategy. docs/architecture.md has the recipe for a new one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import nn

from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.options import check_chunks
from shoal.strategies.parallel.layout import Layout
from shoal.trainer.config.schema import Config, StrategyConfig
from shoal.trainer.protocol.planning import CostModel
from shoal.trainer.protocol.run_spec import Placement, RunSpec


class StrategySpec(ABC):
    """Checks, builds and describes one strategy. Only `build` has to be written.

    A spec is made in the preflight check, and again on each rank.
    """

    distributed = True  # if not, a job has one rank, and no process group
    pipelined = False  # whether it has stages and a schedule

    @abstractmethod
    def build(self, run: RunSpec, **arguments: Any) -> MicrobatchStrategy:
        """Returns the Lightning strategy for one rank.

        `arguments` are for its constructor: `chunks`, `checkpoint` and `logger`, and if it is
        distributed also `timeout`, `cluster_environment` and `parallel_devices`. They include
        `blocks` if the config sets that.
        """

    def used_keys(self, settings: StrategyConfig) -> list[str]:
        """The keys of `strategy` that it reads. Setting any other gets a notice."""
        return ["blocks", *(["timeout_s"] if self.distributed else [])]

    def default_cpu_ranks(self, settings: StrategyConfig) -> int | None:
        """How many CPU ranks its settings call for, if `trainer.devices` does not say."""
        return None

    def split_work(
        self,
        config: Config,
        placement: Placement,
        model: nn.Module,
        batch_size: int | None,
        balance: list[int] | None,
    ) -> Layout | None:
        """Refuses a job that cannot be split as asked, and sets `config.chunks` if that is None.

        A pipeline returns its layout. `balance` is that of the checkpoint, if it still holds.
        """
        config.chunks = config.chunks or 1
        check_chunks(config.chunks, batch_size, placement.ranks, "data.batch_size")
        return None

    def notices(self, config: Config, placement: Placement, layout: Layout | None) -> Iterator[str]:
        """Yields what the user should know of this split, before the run starts."""
        return iter(())

    def memory_hints(self, placement: Placement, layout: Layout | None) -> list[str]:
        """Overrides of its own that would lower the memory of a rank's activations."""
        return []

    def cost_model(self, settings: StrategyConfig) -> CostModel | None:
        """How the planner predicts it. With None, the planner refuses it instead of guessing."""
        return None
