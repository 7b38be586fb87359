"""The base of the multi-rank strategies: their process groups, loaders and optimizers."""

import os
import weakref
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.strategies import compat, seeds
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.collectives import CollectiveStrategy
from shoal.strategies.messages.objects import gather_object
from shoal.strategies.model.blocks import Patterns
from shoal.strategies.options import CheckpointMode, ShardMode, check_group_size
from shoal.strategies.parallel.batchnorm.convert import is_synchronised
from shoal.strategies.parallel.batchnorm.exchange import Exchange
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel
from shoal.strategies.parallel.process_groups import neighbours_group
from shoal.strategies.parallel.sharding.local_update import LocalUpdate
from shoal.strategies.parallel.sharding.optimizer_scope import check_optimizer
from shoal.strategies.parallel.sharding.optimizer_state import ShardedOptimizerState
from shoal.strategies.runtime.engine import Engine

_SPLIT = "_shoal_split"


def check_no_sync_batchnorm(model: nn.Module) -> None:
    """Raises if the model has SyncBatchNorm layers. For a strategy without `sync_bn`."""
    if any(map(is_synchronised, batch_norms_in(model))):
        raise ShoalError(
            "The model has SyncBatchNorm layers, but the strategy does not synchronise them.\n"
            "Leave out sync_bn=false."
        )


class Split:
    """What a strategy has made of a module's weights. The module keeps it for a later strategy."""

    def __init__(self, module: nn.Module, kind: str, parts: dict[str, Any]) -> None:
        self.module, self.kind, self.parts = weakref.ref(module), kind, parts

    def __deepcopy__(self, memo: Any) -> "Split":
        return self


class DistributedStrategy(CollectiveStrategy):
    """Uses Lightning's `DDPStrategy` for launching and the process group, but not to wrap a model.

    The ranks form replicas of the model, each of one rank or one pipeline. Replica r takes the
    samples r, r + replicas, and so on of each batch.
    """

    def __init__(
        self,
        chunks: int | None,
        checkpoint: CheckpointMode,
        blocks: Patterns,
        logger: bool,
        sync_bn: bool,
        sync_bn_group_size: int | None,
        shard: ShardMode = "none",
        shard_group_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(chunks, checkpoint, blocks, logger, **kwargs)
        if sync_bn_group_size is not None and not sync_bn:
            raise ShoalError("sync_bn_group_size needs sync_bn.\nLeave out one of the two.")
        if shard_group_size is not None and shard == "none":
            raise ShoalError('shard_group_size needs shard.\nTry shard="optimizer" with it.')
        self.shard, self.shard_group_size = shard, shard_group_size
        self.sync_bn = sync_bn
        self.sync_bn_group_size = sync_bn_group_size
        self.sync_kernel: SyncKernel | None = None
        self._split_parameters: list[nn.Parameter] = []
        self._sharded_updates: dict[Optimizer, ShardedOptimizerState | LocalUpdate] = {}

    def _refuse_ddp_settings(self, name: str, arguments: Iterable[str]) -> None:
        unused = [*self._settings.ddp_kwargs, *(key for key in arguments if key.startswith("ddp_"))]
        # The other start methods copy rank 0's weights back, as if they were the whole model's.
        if self._settings.start_method != "popen":
            unused.append("start_method")
        if unused:
            raise ShoalError(f"{name} does not take {unused[0]}.\nLeave it out.")

    def _has_other_weights(self, parameters: list[nn.Parameter]) -> bool:
        """Than when they were split. A hook may replace a head, or make a new teacher."""
        return list(map(id, parameters)) != list(map(id, self._split_parameters))

    def _leave_split(self, kind: str, *attributes: str) -> None:
        parts = {name: getattr(self, name) for name in attributes}
        vars(self.module)[_SPLIT] = Split(self.module, kind, parts)

    def _take_over_split(self, kind: str | None) -> bool:
        """Goes on with the weights as an earlier Trainer has left them, if it has split them."""
        if (split := vars(self.module).get(_SPLIT)) is None:
            return False
        if split.kind != kind or split.module() is not self.module:
            raise ShoalError(
                f"This module's weights are already split, by {split.kind}.\nUse that again, or "
                "save a checkpoint and load it into a new module."
            )
        vars(self).update(split.parts)
        return True

    @abstractmethod
    def _broadcast_buffers(self) -> None:
        """Copies the first replica's buffers to the others.

        Replicas that saw different samples must still validate, and end with, the same model.
        """

    def on_validation_start(self) -> None:
        self._broadcast_buffers()

    def on_train_end(self) -> None:
        self._broadcast_buffers()

    def on_train_start(self) -> None:
        compat.share_sigterm_over(self.module.trainer, self.host_group)

    def _synchronise_loaders(self, trainer: Trainer) -> None:
        """Makes all ranks read the same batches: no DistributedSampler, and the same RNG state."""
        compat.disable_distributed_sampler(trainer)
        seeds.set_host_state(self.broadcast(seeds.host_state()))
        if (device := self.root_device).type == "cuda":
            torch.cuda.set_rng_state(self.broadcast(torch.cuda.get_rng_state(device)), device)

    def _set_up_lightning(self, trainer: Trainer) -> None:
        if self.splits_weights:  # a model summary would run the whole model on it
            example, self.module.example_input_array = self.module.example_input_array, None
            self._until_teardown.callback(setattr, self.module, "example_input_array", example)
        if trainer.state.fn == "fit" or not self.splits_weights:
            return super()._set_up_lightning(trainer)
        assert self.accelerator is not None  # DDPStrategy would copy rank 0's weights to the others
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.module)
        self.model_to_device()
        self.setup_precision_plugin()

    def _shard_optimizer(self, trainer: Trainer) -> None:
        """Checks that the optimizers allow `shard`, and shares out their state."""
        if trainer.state.fn != "fit":
            return
        self._sharded_updates, size = {}, self.shard_group_size
        peers = self.mesh.group("replica")
        if size and self.shard == "optimizer":
            ranks, timeout = self.mesh.size("stage"), self._settings.timeout
            peers = neighbours_group("shards", size, ranks, timeout)
        for optimizer in self.optimizers if self.shard != "none" else ():
            if has_peers := (size or self.mesh.size("replica")) > 1:
                check_optimizer(optimizer, self.shard, self.root_device)
            if self.shard == "all":
                self._sharded_updates[optimizer] = LocalUpdate(optimizer)
            elif has_peers:
                self._sharded_updates[optimizer] = ShardedOptimizerState(optimizer, peers)

    def updates(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        state = self._sharded_updates.get(optimizer)
        return super().updates(optimizer, parameter) if state is None else state.owns(parameter)

    def _before_update(self, optimizer: Optimizer) -> None:
        if (state := self._sharded_updates.get(optimizer)) is not None:
            state.before_update()

    def _after_update(self, optimizer: Optimizer) -> None:
        if (state := self._sharded_updates.get(optimizer)) is not None and state.is_updating:
            with self.recorder.span("optimizer" if self.shard == "all" else "weight exchange"):
                state.after_update()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Rank 0 gets the state that a single process would have."""
        saved = optimizer.state_dict()
        is_shared_out = isinstance(self._sharded_updates.get(optimizer), ShardedOptimizerState)
        if not (is_shared_out or self.cuts_model):
            return saved
        speaks = is_shared_out or self.mesh.index("replica") == 0
        whole = self._gather_on_rank_zero(saved["state"] if speaks else {})
        return saved | {"state": dict(sorted(whole.items()))}

    def _gather_on_rank_zero(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        on_host = move_data_to_device(entries, torch.device("cpu"))
        parts = gather_object(on_host, self.host_group)
        return {key: value for part in parts for key, value in part.items()}

    def _sum_over_parts(self, value: Tensor) -> Tensor:
        if self.splits_weights:
            dist.all_reduce(value)
        return value

    def configure_ddp(self) -> None:
        """Does nothing: the LightningModule is not wrapped in DistributedDataParallel."""

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def process_dataloader(self, dataloader: Any) -> Any:
        seeds_workers = int(os.environ.get("PL_SEED_WORKERS", 0))
        if seeds_workers and getattr(dataloader, "worker_init_fn", False) is None:
            # Lightning would seed each rank's workers differently, and so their streams.
            dataloader.worker_init_fn = partial(pl_worker_init_function, rank=0)
        return super().process_dataloader(dataloader)

    def _check_groups(self, replicas: int) -> None:
        """Takes over `Trainer(sync_batchnorm=True)`, and checks the groups of replicas."""
        check_group_size(self.shard_group_size, replicas, "shard_group_size")
        if (plugin := compat.take_layer_sync(self)) is not None:  # Trainer(sync_batchnorm=True)
            size = getattr(plugin, "group_size", None)
            self.sync_bn_group_size = self.sync_bn_group_size or size
            self.sync_bn = True
        check_group_size(self.sync_bn_group_size, replicas)
        if not self.sync_bn:
            check_no_sync_batchnorm(self.module)

    def _synchronise_norms(self, engine: Engine) -> Engine:
        """Gives the engine SyncBatchNorm over the replicas, if it needs that."""
        if self.sync_bn and engine.norms and self.mesh.size("replica") > 1:
            if self.sync_kernel is None:
                timeout, ranks = self._settings.timeout, self.mesh.size("stage")
                group = neighbours_group("norms", self.sync_bn_group_size, ranks, timeout)
                self.sync_kernel = SyncKernel(Exchange(group, timeout))
            engine.runner.sync_kernel = self.sync_kernel
        return engine

    def _norm_samples(self, samples: int) -> int:
        replicas = self.mesh.size("replica")
        together = (self.sync_bn_group_size or replicas) if self.sync_bn else 1
        return samples * together // (replicas * (self.chunks or 1))
