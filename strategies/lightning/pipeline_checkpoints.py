"""Lightning's checkpoints of a pipeline: rank 0 gathers what one process would have written."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shoal.strategies.containers import walk, with_items
from shoal.strategies.lightning.distributed import DistributedStrategy
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.parallel.stages.partition import Partition


class GatheredCheckpoints(DistributedStrategy):
    """The part of `PipelineStrategy` that saves and loads."""

    _partition: Partition

    def local_state_dict(self) -> dict[str, Any]:
        state = self.module.state_dict()
        return {key: value for key, value in state.items() if self._partition.holds_key(key)}

    def lightning_module_state_dict(self) -> dict[str, Any]:
        whole = self._gather_on_rank_zero(self.local_state_dict())
        state = self.module.state_dict()  # for the order of its keys, and its metadata
        state.update(whole)
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Also gathers what rank 0 lacks of the callbacks' state, such as averaged weights."""
        found = {path: item for path, item in walk(checkpoint) if isinstance(item, Tensor)}
        lacking = [p for p, t in found.items() if isinstance(t, Absent | DTensor)]
        lacking = self.gather_objects(lacking)[0]
        own = {p: found[p] for p in lacking if p in found and not isinstance(found[p], Absent)}
        whole = with_items(checkpoint, self._gather_on_rank_zero(own))
        super().save_checkpoint(whole, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = []
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            own = {index for index, p in enumerate(parameters) if not isinstance(p, Absent)}
            states.append(saved | {"state": {i: s for i, s in saved["state"].items() if i in own}})
        super().load_optimizer_state_dict({"optimizer_states": states})
