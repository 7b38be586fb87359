"""The tasks whose loss compares one output of the model with one target."""

from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from shoal.strategies.data.batches import IGNORED, split_batch
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import is_sequential
from shoal.trainer.config.schema import Share
from shoal.trainer.cross_entropy import summed_cross_entropy
from shoal.trainer.outputs import reads_predictions

_FEW_LOGITS = 1 << 12  # in a sample, for which torch's own loss is quicker


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check_labels(output: Tensor, target: Tensor) -> None:
    if output.shape[:-1] != target.shape or target.is_floating_point():
        raise ShoalError(
            f"Cross-entropy cannot score an output of shape {list(output.shape)} against "
            f"{target.dtype} targets of shape {list(target.shape)}.\n"
            "It needs an integer per row of logits. Try task=regression, or your own task."
        )


class Mixed(NamedTuple):
    """The target of a sample that mixup has made of two."""

    first: Tensor
    second: Tensor
    share: Tensor  # of the first


class Classification:
    """Cross-entropy on logits (..., classes) and labels (...).

    `mixup` is the alpha of the beta distribution from which each sample's share is drawn.
    """

    def __init__(
        self, label_smoothing: Share = 0.0, mixup: Annotated[float, Field(ge=0)] | None = None
    ) -> None:
        self.label_smoothing, self.mixup = label_smoothing, mixup or 0.0

    def mix_batch(self, batch: Any, seed: int) -> tuple[Tensor, Mixed]:
        """Blends each sample of a training batch with another."""
        x, labels = split_batch(batch)
        if not (isinstance(x, Tensor) and x.is_floating_point() and labels.dim() == 1):
            raise ShoalError(
                "Mixup needs one floating-point input and one label for each sample.\n"
                "Try task.mixup=0."
            )
        random = np.random.default_rng(seed)
        others = torch.from_numpy(random.permutation(len(x)))
        share = torch.from_numpy(random.beta(self.mixup, self.mixup, len(x))).to(x)
        mixed = x[others].lerp(x, share.view(-1, *[1] * (x.dim() - 1)))
        return mixed, Mixed(labels, labels[others], share)

    def _losses(self, output: Tensor, target: Tensor, reduction: str) -> Tensor:
        _check_labels(output, target)
        return F.cross_entropy(
            at_least_float32(output.flatten(0, -2)),
            target.flatten().long(),
            reduction=reduction,
            label_smoothing=self.label_smoothing,
        )

    @reads_predictions
    def loss(self, output: Tensor, target: Tensor | Mixed) -> tuple[Tensor, Tensor]:
        if isinstance(target, Tensor):
            return self._losses(output, target, "sum"), (target != IGNORED).sum()
        first, second = (self._losses(output, labels, "none") for labels in target[:2])
        return second.lerp(first, target[2].to(first)).sum(), (target[0] != IGNORED).sum()

    @reads_predictions
    def metrics(self, output: Tensor, target: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        counted = (target != IGNORED).sum()
        found = {"accuracy": ((output.argmax(-1) == target).sum(), counted)}
        if output.shape[-1] > 5:
            found["top5"] = ((output.topk(5).indices == target[..., None]).sum(), counted)
        return found


class LanguageModel:
    """Cross-entropy of the next token.

    Unless `fuse_head` is false, the model's head becomes a part of the loss wherever that is exact.
    """

    data_kinds = ("text",)
    predicts_next_token = True  # so labels that repeat `input_ids` are shifted
    counts_tokens = True  # so the meters show tokens/s and perplexity
    label_smoothing = 0.0
    fuse_head = True

    def __init__(self, label_smoothing: Share | None = None, fuse_head: bool | None = None) -> None:
        self.label_smoothing, self.fuse_head = label_smoothing or 0.0, fuse_head is not False

    @reads_predictions
    def loss(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return Classification(self.label_smoothing).loss(output, target)

    @reads_predictions
    def lean_loss(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Computes `loss` in less time and memory, but allows only one backward pass."""
        if self.label_smoothing or output.numel() < _FEW_LOGITS * len(output):
            return self.loss(output, target)
        _check_labels(output, target)
        total = summed_cross_entropy(output.flatten(0, -2), target.flatten().long())
        return total, (target != IGNORED).sum()


class SequenceToSequence:
    """Cross-entropy of a target text, as an encoder-decoder model that takes `labels` gives it."""

    data_kinds = ("text_pairs",)
    counts_tokens = True

    def fit_to(self, model: nn.Module, data: Any) -> None:
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", True) or is_sequential(
            model
        ):
            raise ShoalError(
                f"{type(model).__name__} has no encoder and decoder, for a source and a target.\n"
                "Try model=hf_seq2seq or model=hf_embedding, or for a language model data=chat."
            )

    def fine_tuning_defaults(self, model: nn.Module, data: Any) -> dict[str, Any]:
        is_t5 = "t5" in getattr(
            getattr(model, "config", None), "model_type", ""
        )  # its weights are large
        return {"trainer.max_epochs": 3} | ({"optimizer.lr": 3e-4} if is_t5 else {})

    @reads_predictions
    def loss(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return Classification().loss(output, target)


class Segmentation:
    """Cross-entropy of each pixel, on logits (B, classes, H, W) and labels (B, H, W)."""

    @reads_predictions
    def loss(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.dim() < 3 or output[:, 0].shape != target.shape or target.is_floating_point():
            raise ShoalError(
                f"Segmentation cannot score an output of shape {list(output.shape)} against "
                f"{target.dtype} targets of shape {list(target.shape)}.\n"
                "It needs an integer for each pixel. Try model=unet data=segmentation."
            )
        # On CUDA, the kernel that sums over pixels is not deterministic.
        total = F.cross_entropy(at_least_float32(output), target.long(), reduction="none").sum()
        return total, (target != IGNORED).sum()

    @reads_predictions
    def metrics(self, output: Tensor, target: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns pixel accuracy and IoU, averaged over each image's true or predicted classes."""
        labels = target.flatten(1)[:, None]  # B, 1, pixels
        classes = torch.arange(output.shape[1], device=output.device)[:, None]
        true = labels == classes  # B, classes, pixels
        predicted = (output.argmax(1).flatten(1)[:, None] == classes) & (labels != IGNORED)
        intersection, union = (true & predicted).sum(2), (true | predicted).sum(2)
        return {
            "accuracy": (intersection.sum(), true.sum()),
            "iou": ((intersection.double() / union.clamp(min=1)).sum(), (union > 0).sum()),
        }


class Regression:
    """Mean squared error over all the targets' values."""

    def _errors(self, output: Tensor, target: Tensor) -> Tensor:
        if output.squeeze().shape != target.squeeze().shape:
            raise ShoalError(
                f"The model's output has the shape {list(output.shape)}, but the target has "
                f"{list(target.shape)}.\nGive the last layer as many outputs as there are targets."
            )
        return at_least_float32(output).reshape(target.shape) - target

    @reads_predictions
    def loss(self, output: Tensor, target: Tensor) -> tuple[Tensor, int]:
        return self._errors(output, target).square().sum(), target.numel()

    @reads_predictions
    def metrics(self, output: Tensor, target: Tensor) -> dict[str, tuple[Tensor, int]]:
        return {"mae": (self._errors(output, target).abs().sum(), target.numel())}
