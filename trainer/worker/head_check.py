"""The preflight check of whether a model's head and the task's loss can be one operation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.compat import version_counter
from shoal.strategies.data.batches import tensors_in
from shoal.strategies.head.fusion import FusedHead, is_unread
from shoal.strategies.profiling import sample_batch
from shoal.trainer import outputs
from shoal.trainer.config.components import optional_method
from shoal.trainer.data.loaders import Data
from shoal.trainer.worker import model_inputs
from shoal.trainer.worker.lightning_module import has_own_steps, only_sums_cross_entropy

_FEED_FORWARD = 4  # times the width: logits that are no wider take little of a model's memory
_OF_LOSS = frozenset({"num_items_in_batch", "ignore_index", "shift_labels"})


class _Trial(FusedHead):
    """Notes the logits that the head gives, and stands in for a model's own loss with a number."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.logits: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.labels: Any = None

    def lazily(self, input: Tensor) -> Tensor:
        self.logits.append(super().lazily(input))
        return self.logits[-1]

    def loss_function(self, logits: Any, labels: Any = None, *_: Any, **kwargs: Any) -> Any:
        is_plain = logits is self.logits[0] and all(kwargs.get(k) is None for k in _OF_LOSS)
        self.labels = labels if is_plain else None
        self.losses.append(torch.zeros(()))
        return self.losses[-1]


def _gives_plain_logits(
    model: nn.Module, layer: nn.Linear, input: Any, target: Any, takes_labels: bool, training: bool
) -> bool:
    trial = _Trial(model, layer, outputs.predictions_in, takes_labels)

    def check(output: Any, given: Any) -> bool:
        kept = tensors_in([item for part in model.modules() for item in vars(part).values()])
        logits, loss = outputs.predictions_in(output), outputs.losses_in(output).get("loss")
        if is_unread(logits):
            logits.call.check()
        return (
            is_unread(logits)
            and list(map(id, trial.logits)) == [id(logits)]
            and not any(tensor is logits for tensor in kept)
            and logits.shape[1:-1] == target.shape[1:]
            and list(map(id, trial.losses)) == [id(loss)] * takes_labels
            and (loss is None or (takes_labels and not version_counter(loss)))
            # Equal labels are not enough: a mask may happen to hide none of these.
            and (not takes_labels or trial.labels is given["labels"])
            and not (takes_labels and version_counter(trial.labels))
        )

    modes = [(part, "training", training and part.training) for part in model.modules()]
    with trial.bypassing(), replaced_attributes(modes):
        return bool(model_inputs.trial_output(model, input, check, training))


def can_fuse(model: nn.Module, task: Any, data: Data, target_argument: str | None) -> bool:
    """Whether the logits are the output of `get_output_embeddings()`, and only the loss reads them.

    That is found by running the model: many scale or cap their logits, or add to their own loss.
    """
    layer: Any = (optional_method(model, "get_output_embeddings") or list)()
    if has_own_steps(model) or not only_sums_cross_entropy(task) or type(layer) is not nn.Linear:
        return False
    if layer.out_features <= _FEED_FORWARD * layer.in_features:
        return False
    if target_argument:  # only then, as asking GPT-2 for its loss logs a warning
        own_loss = getattr(getattr(model, "loss_function", None), "__name__", None)
        if (target_argument, own_loss) != ("labels", "ForCausalLMLoss"):
            return False
    if (first := sample_batch.first_batch(data.train)) is None:
        return False
    try:
        input, target = model_inputs.split(model, task, first.batch, target_argument)
        is_labels = isinstance(target, Tensor) and not target.is_floating_point()
        trial = partial(_gives_plain_logits, model, layer, input, target, bool(target_argument))
        return is_labels and trial(training=True) and trial(training=False)
    except Exception:  # it needs its logits; any other fault shows when the run starts
        return False
