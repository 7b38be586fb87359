"""The base of the multi-rank strategies: their process groups, loaders and optimizers."""

import os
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
from shoal.strategies.containers import walk, with_items
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.splitting import SplittingStrategy
from shoal.strategies.messages.objects import broadcast_all, gather_object
from shoal.strategies.model.blocks import Patterns
from shoal.strategies.options import CheckpointMode, ShardMode, check_group_size
from shoal.strategies.parallel.batchnorm.convert import is_synchronised
from shoal.strategies.parallel.batchnorm.exchange import Exchange
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.local_update import LocalUpdate
from shoal.strategies.parallel.sharding.optimizer_scope import check_optimizer
from shoal.strategies.parallel.sharding.optimizer_state import ShardedOptimizerState
from shoal.strategies.runtime.engine import Engine


def check_no_sync_batchnorm(model: nn.Module) -> None:
    """Raises if the model has SyncBatchNorm layers. For a strategy without `sync_bn`."""
    if any(map(is_synchronised, batch_norms_in(model))):
        raise ShoalError(
            "The model has SyncBatchNorm layers, but the strategy does not synchronise them.\n"
            "Leave out sync_bn=false."
        )


class DistributedStrategy(SplittingStrategy):
    """Uses Lightning's `DDPStrategy` for launching and the process group, but not to wrap a model.

    The ranks form replicas of the model. Replica r takes the samples r, r + replicas, and so on of
    each batch.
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
        self._sharded_updates: dict[Optimizer, list[ShardedOptimizerState | LocalUpdate]] = {}

    def _refuse_ddp_settings(self, name: str, arguments: Iterable[str]) -> None:
        unused = [*self._settings.ddp_kwargs, *(key for key in arguments if key.startswith("ddp_"))]
        # The other start methods copy rank 0's weights back, as if they were the whole model's.
        if self._settings.start_method != "popen":
            unused.append("start_method")
        if unused:
            raise ShoalError(f"{name} does not take {unused[0]}.\nLeave it out.")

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
        self._broadcast_other_trained()

    def _broadcast_other_trained(self) -> None:
        """Tensors that an optimizer has, and the module does not, may come from other seeds."""
        engine = self._engine_for_step()
        others = engine.trained[len(engine.parameters) :]
        are_plain = self.gather_objects([type(p) in (Tensor, nn.Parameter) for p in others])
        for tensor, *on_ranks in zip(others, *are_plain, strict=False):
            if all(on_ranks):
                broadcast_all([copy := tensor.detach().cpu()], 0, self.host_group)
                tensor.data.copy_(copy)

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
        """Checks that the optimizers allow what is split, and shares out their state."""
        if trainer.state.fn != "fit":
            return
        self._sharded_updates, size, mesh = {}, self.shard_group_size, self.mesh
        has_peers = (
            self.shard != "none" and (size or mesh.size("replica")) * mesh.size("context") > 1
        )
        for optimizer in self.optimizers:
            updates = self._sharded_updates[optimizer] = []
            if has_peers:
                check_optimizer(optimizer, self.shard, self.root_device)
            if self.tensor_parallel > 1:
                check_optimizer(optimizer, "all", self.root_device, self.tensor_parallel)
            if self.shard == "all" or self.tensor_parallel > 1:
                updates.append(LocalUpdate(optimizer))
            if self.shard == "optimizer" and has_peers:
                peers = mesh.along("shards", "replica", "context", replicas=size)
                updates.insert(0, ShardedOptimizerState(optimizer, peers))

    def updates(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        is_own = all(each.owns(parameter) for each in self._sharded_updates.get(optimizer, ()))
        return is_own and super().updates(optimizer, parameter)

    def _before_update(self, optimizer: Optimizer) -> None:
        for each in self._sharded_updates.get(optimizer, ()):
            each.before_update()

    def _after_update(self, optimizer: Optimizer) -> None:
        for each in reversed(self._sharded_updates.get(optimizer, ())):
            if each.is_updating:
                kind = "optimizer" if isinstance(each, LocalUpdate) else "weight exchange"
                with self.recorder.span(kind):
                    each.after_update()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Rank 0 gets the state that a single process would have."""
        saved, updates = optimizer.state_dict(), self._sharded_updates.get(optimizer, ())
        is_shared_out = any(isinstance(each, ShardedOptimizerState) for each in updates)
        if not (is_shared_out or self.cuts_model):
            return saved
        whole = self._gather_on_rank_zero(saved["state"], from_every_copy=is_shared_out)
        return saved | {"state": dict(sorted(whole.items()))}

    def _with_whole_tensors(self, value: Any, keeps: bool) -> Any:
        """Gathers the `DTensor`s, one at a time, into the host's memory of a rank that `keeps`."""
        gathered = {}
        for path, item in walk(value):
            if (whole := dtensors.whole(item)) is not item and keeps:
                gathered[path] = whole.cpu()
        return with_items(value, gathered)

    def _gather_on_rank_zero(
        self, entries: dict[Any, Any], from_every_copy: bool = False
    ) -> dict[Any, Any]:
        speaks = self.mesh.is_first("tensor", *() if from_every_copy else ("replica", "context"))
        entries = self._with_whole_tensors(entries, speaks)
        on_host = move_data_to_device(entries if speaks else {}, torch.device("cpu"))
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
                group = self.mesh.along("norms", "replica", replicas=self.sync_bn_group_size)
                self.sync_kernel = SyncKernel(Exchange(group, self._settings.timeout))
            engine.runner.sync_kernel = self.sync_kernel
        return engine

    def _norm_samples(self, samples: int) -> int:
        replicas = self.mesh.size("replica")
        together = (self.sync_bn_group_size or replicas) if self.sync_bn else 1
        return samples * together // (replicas * (self.chunks or 1))
