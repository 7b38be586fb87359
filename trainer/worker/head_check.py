"""The preflight check of whether a model's head and the task's loss can be one operation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.strategies.head.fusion import FusedHead
from shoal.strategies.measuring import sample_batch
from shoal.strategies.step import glue
from shoal.strategies.step.batches import tensors_in
from shoal.trainer import outputs
from shoal.trainer.config.components import optional_method
from shoal.trainer.data.loaders import Data
from shoal.trainer.worker import model_inputs
from shoal.trainer.worker.lightning_module import has_own_steps, only_sums_cross_entropy

_NO_VALUES = glue.READS_TYPE | glue.READS_SHAPE
_NO_VALUES |= {"requires_grad", "_version", "is_inference", "grad_fn"}
_FEED_FORWARD = 4  # times the width: logits that are no wider take little of a model's memory
_OF_LOSS = frozenset({"num_items_in_batch", "ignore_index", "shift_labels"})


class _Trial(FusedHead):
    """Notes what a model does with its head's output, and with its own loss."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.outputs = []
        self.losses: list[Tensor] = []
        self.is_plain = True

    def loss_function(self, logits: Any = None, labels: Any = None, *_: Any, **kwargs: Any) -> Any:
        self.is_plain &= self.has_made(logits) and all(kwargs.get(k) is None for k in _OF_LOSS)
        self.labels, self.losses = labels, [*self.losses, torch.zeros(())]
        return self.losses[-1]

    def has_made(self, tensor: Any) -> bool:
        return any(tensor is own for own in (*(self.outputs or ()), *self.losses))


class _Uses(TorchFunctionMode):
    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self._trial = trial

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(self._trial.has_made, glue.operands(args, kwargs))):
            self._trial.is_plain &= glue.op_name(func) in _NO_VALUES
        return func(*args, **kwargs or {})


def _gives_plain_logits(
    model: nn.Module, layer: nn.Linear, input: Any, target: Any, takes_labels: bool
) -> bool:
    trial = _Trial(model, layer, outputs.predictions_in, 0.0, takes_labels)

    def check(output: Any) -> bool:
        kept = (item for part in model.modules() for item in vars(part).values())
        logits, loss = outputs.predictions_in(output), outputs.losses_in(output).get("loss")
        return (
            trial.is_plain
            and [id(own) for own in trial.outputs or ()] == [id(logits)]
            and [id(own) for own in trial.losses] == ([] if loss is None else [id(loss)])
            and len(trial.losses) == takes_labels
            and (not takes_labels or torch.equal(trial.labels, target[: len(logits)]))
            and logits.shape[1:-1] == target.shape[1:]
            and not any(map(trial.has_made, tensors_in(list(kept))))
        )

    with trial.bypassing():
        return bool(model_inputs.trial_output(model, input, check, _Uses(trial)))


def can_fuse(model: nn.Module, task: Any, data: Data, target_argument: str | None) -> bool:
    """Whether the logits are the output of `get_output_embeddings()`, and only the loss reads them.

    That is found by running the model: many scale or cap their logits, or add to their own loss.
    """
    layer: Any = (optional_method(model, "get_output_embeddings") or list)()
    if has_own_steps(model) or not only_sums_cross_entropy(task) or type(layer) is not nn.Linear:
        return False
    if layer.out_features <= _FEED_FORWARD * layer.in_features:
        return False
    own_loss = getattr(getattr(model, "loss_function", None), "__name__", None)
    if target_argument and (target_argument, own_loss) != ("labels", "ForCausalLMLoss"):
        return False
    if (first := sample_batch.first_batch(data.train)) is None:
        return False
    try:
        input, target = model_inputs.split(model, task, first.batch, target_argument)
        is_labels = isinstance(target, Tensor) and not target.is_floating_point()
        return is_labels and _gives_plain_logits(model, layer, input, target, bool(target_argument))
    except Exception:  # it needs its logits; any other fault shows when the run starts
        return False
