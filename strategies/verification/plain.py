"""The reference that a job is compared with: one process, and the whole batch at once."""

from dataclasses import replace
from typing import Any

from lightning.pytorch.strategies import Strategy
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.lightning.loading import Loaded
from shoal.strategies.lightning.module_contract import STEPS, has_own_step
from shoal.strategies.lightning.single import SingleStrategy
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.seeds import derive_seed, preserve_rng_state, reseed


class PlainStrategy(SingleStrategy):
    """Loads data as Shoal does, fuses no head, and leaves a module's own steps to stock Lightning.

    Another `salt` gives the steps other random numbers, and changes nothing else. With
    `builds_plainly`, the model is built without deferred initialisation.
    """

    def __init__(self, salt: int = 0, builds_plainly: bool = False) -> None:
        super().__init__()
        self._salt, self.builds_plainly = salt, builds_plainly

    def find_blocks(self, for_any_split: bool = False) -> Blocks:
        return replace(super().find_blocks(for_any_split), fuses_head=False)

    def _deal(self, batch: Any, batch_idx: int, kind: str) -> Loaded:
        own = (loaded := super()._deal(batch, batch_idx, kind)).own_samples
        return loaded._replace(own_samples=own._replace(seed=own.seed + self._salt))

    def _stock_step(self, kind: str, *arguments: Any) -> Any:
        with preserve_rng_state(self.root_device):
            index = arguments[1] if arguments[1:] else compat.batch_index(self.module.trainer)
            seed = self._deal(arguments[0], index, kind).own_samples.seed
            reseed(derive_seed(seed, "step"), self.root_device)
            return getattr(Strategy, STEPS[kind])(self, *arguments)

    def training_step(self, *arguments: Any) -> Any:
        if has_own_step(self.module, "train"):
            return self._stock_step("train", *arguments)
        return super().training_step(*arguments)

    def validation_step(self, *arguments: Any) -> Any:
        if has_own_step(self.module, "val"):
            return self._stock_step("val", *arguments)
        return super().validation_step(*arguments)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        owner: Any = Strategy if has_own_step(self.module, "train") else SingleStrategy
        loss: Tensor = owner.backward(self, closure_loss, *args, **kwargs)
        return loss
