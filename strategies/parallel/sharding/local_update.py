"""Has an optimizer of sharded weights update this rank's rows as plain tensors.

An update of each value by itself needs no more. `DTensor` lacks some of the optimizers' operators,
such as fused SGD's, and makes the others slower to call. Between updates, the optimizer has the
sharded weights and a sharded state, for hooks and checkpoints.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.sharding.optimizer_scope import is_shardable_state, refusal
from shoal.strategies.parallel.sharding.partition import as_sharded


class LocalUpdate:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        # For the length of an update: a list of the optimizer's, a place in it, and what was there.
        self._replaced: list[tuple[list[Tensor], int, DTensor, dict[str, Any]]] = []
        for group in optimizer.param_groups:  # they may date from before the sharding
            for index, parameter in enumerate(group["params"]):
                shard = group["params"][index] = as_sharded(parameter)
                if state := optimizer.state.pop(parameter, None):
                    optimizer.state[shard] = dtensors.shard_state(shard, state)
        optimizer.register_load_state_dict_pre_hook(dtensors.shard_state_on_load)

    def owns(self, parameter: Tensor) -> bool:
        return True

    @property
    def is_updating(self) -> bool:
        return bool(self._replaced)

    def before_update(self) -> None:
        states = self._optimizer.state
        for parameters in (group["params"] for group in self._optimizer.param_groups):
            for index, shard in enumerate(parameters):
                if not isinstance(shard, DTensor):
                    continue
                rows = parameters[index] = dtensors.local(shard).detach()
                dtensors.with_marks(rows, shard).requires_grad_(shard.requires_grad)
                rows.grad = None if shard.grad is None else dtensors.local(shard.grad)
                if state := states.pop(shard, {}):
                    states[rows] = {name: dtensors.local(value) for name, value in state.items()}
                self._replaced.append((parameters, index, shard, state))

    @torch.no_grad()
    def after_update(self) -> None:
        states, replaced, self._replaced = self._optimizer.state, self._replaced, []
        for parameters, index, shard, before in replaced:
            rows, parameters[index] = parameters[index], shard
            if not rows.is_set_to(own := dtensors.local(shard)):  # it has assigned to `data`
                own.copy_(rows)
            for name, value in states.pop(rows, {}).items():
                if dtensors.local(before.get(name)) is value:
                    value = before[name]
                elif isinstance(value, Tensor) and value.shape == own.shape and name != "step":
                    value = dtensors.with_rows(shard, value)
                elif not is_shardable_state(value, own.shape):
                    kind = type(self._optimizer).__name__
                    raise refusal({"all": f"{kind} keeps {name} for a whole tensor"}, "all")
                states[shard][name] = value
