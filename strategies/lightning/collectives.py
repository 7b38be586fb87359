"""A strategy's process groups and collectives, and what the user's steps and hooks see of them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from shoal.strategies import compat, seeds
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.graph import one_rank
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.lightning import hooks
from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.logs import without_sync
from shoal.strategies.messages.meeting import meet
from shoal.strategies.messages.objects import all_gather_object, broadcast_object
from shoal.strategies.parallel.process_groups import group_for

_UNKNOWN: list[tuple[Any, str, Any]] = []


class CollectiveStrategy(MicrobatchStrategy, DDPStrategy):
    """Has the job act as one rank wherever each rank has the whole batch, or all its results."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = compat.ddp_settings(self)
        self.host_group: Any = None

    def setup_distributed(self) -> None:
        with seeds.preserve_rng_state(self.root_device):  # Lightning would seed again
            super().setup_distributed()
        # Small values that the host needs (metrics, checksums) use gloo, to avoid GPU syncs.
        self.host_group = group_for("facts", range(self.world_size), self._settings.timeout, "gloo")

    def setup_environment(self) -> None:
        super().setup_environment()
        timeout, ranks = self._settings.timeout, range(self.world_size)
        alone = [group_for("alone", [rank], timeout, "gloo") for rank in ranks][self.global_rank]
        self._until_teardown.enter_context(one_rank.installed(alone))

    # Hooks

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._cached_sizes = _UNKNOWN
        own = [
            (owner, name)
            for owner, name in hooks.users_hooks(trainer)
            if self.splits_weights or hooks.OF_RESULTS.fullmatch(name)
        ]
        keys = [f"{type(owner).__name__}.{name}" for owner, name in own]
        by_rank = self.gather_objects(keys)  # a callback may be on one rank alone
        changes: list[tuple[Any, str, Any]] = []
        for (owner, name), key in zip(own, keys, strict=True):
            is_everywhere = len({each.count(key) for each in by_rank}) == 1
            context = partial(self._in_hook, name, key if is_everywhere else "")
            changes.append((owner, name, hooks.Wrapped(getattr(owner, name), context)))
        saving = compat.without_modes()(trainer.save_checkpoint)  # which needs the true ranks
        changes.append((trainer, "save_checkpoint", saving))
        self._until_teardown.enter_context(replaced_attributes(changes))

    def _sharing_weights(self) -> AbstractContextManager[None]:
        """Lets a hook use the weights of other ranks, if their tensors do not do so themselves."""
        return nullcontext()

    @contextmanager
    def _in_hook(self, name: str, meeting: str) -> Iterator[None]:
        """The ranks meet at its end, so that one that has used the model alone does not wait."""
        with ExitStack() as stack:
            stack.enter_context(self._sharing_weights())
            if hooks.OF_RESULTS.fullmatch(name):
                stack.enter_context(replaced_attributes(self._cached_sizes))
                stack.enter_context(without_sync(self.module))
                stack.enter_context(one_rank.in_hook())
            yield
        if meeting:
            self._meet(f"the end of {meeting}")

    def _step(self, kind: str, *args: Any, **kwargs: Any) -> Any:
        if not compat.batch_index(self.module.trainer) or self._cached_sizes is _UNKNOWN:
            self._cached_sizes = one_rank.cached_sizes(self.engine.parts, self.mesh.world_size)
        with replaced_attributes(self._cached_sizes):
            return super()._step(kind, *args, **kwargs)

    def _meet(self, place: str) -> None:
        if self.splits_weights and self.host_group is not None:
            with compat.without_modes():
                meet(self.host_group, place)

    # Collectives. A step has the whole batch already, so there the job acts as one rank.

    @property
    def world_size(self) -> int:
        return 1 if one_rank.is_on() else one_rank.WorldSize(super().world_size)

    @property
    def global_rank(self) -> int:
        return one_rank.Rank(super().global_rank) if one_rank.is_on() else super().global_rank

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if one_rank.is_on():
            return tensor[None]
        self._meet("all_gather")
        return super().all_gather(tensor, group, sync_grads)

    def reduce(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if one_rank.is_on():
            return tensor
        self._meet("a reduction")
        return super().reduce(tensor, *args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if Lazy.record is None:  # within a step, one rank may be waiting for a value instead
            self._meet("a barrier")
            with compat.without_modes():
                super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Lightning's would unpickle what it receives."""
        self._meet("a broadcast")
        with compat.without_modes():
            return broadcast_object(obj, src, dist.group.WORLD) if dist.is_initialized() else obj

    def gather_objects(self, value: Any) -> list[Any]:
        self._meet("gather_objects")
        with compat.without_modes():
            return all_gather_object(value, self.host_group)
