"""`task=text_classification`: a class, several classes or a number for each text, or a reward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from shoal.strategies.data.batches import split_batch
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.module_contract import call_model
from shoal.trainer.config.schema import Share
from shoal.trainer.outputs import predictions_in, reads_predictions
from shoal.trainer.tasks import shared_prompt
from shoal.trainer.tasks.standard import Classification, Regression, at_least_float32


class MacroF1(Metric):
    """Over the classes that occur or are predicted. Unlike torchmetrics' own, it needs no count."""

    higher_is_better, full_state_update = True, False
    hits: Tensor
    cases: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("hits", "cases"):
            self.add_state(name, torch.tensor(0), "sum")

    def update(self, predicted: Tensor, true: Tensor) -> None:
        """Both are booleans (samples, classes)."""
        self.hits = self.hits + (predicted & true).sum(0)
        self.cases = self.cases + predicted.sum(0) + true.sum(0)

    def compute(self) -> Tensor:
        return (2 * self.hits / self.cases.clamp(min=1)).sum() / (self.cases > 0).sum().clamp(min=1)


def _scores_of_answers(model: Any, rows: Tensor) -> Tensor:
    """Of a decoder, which scores a text at its last token that is not padding."""
    tokens, _, parts = rows[:, :3].unbind(1)
    places = torch.arange(tokens.shape[1], device=tokens.device)
    places = places * (tokens != model.config.pad_token_id)
    ends = [(places * ((parts == 0) | (parts == part))).argmax(1) for part in (1, 2)]
    hidden = model.base_model(**shared_prompt.arguments(rows))[0]
    return model.score(hidden)[..., 0].gather(1, torch.stack(ends, 1))


class TextClassification:
    """Goes by the target: cross-entropy for an integer, squared error for a number, and binary
    cross-entropy for a row of 0s and 1s. Pairs of preferences have none, and get the Bradley-Terry
    loss of their two scores. `share_prompt` puts both answers in one row, after one prompt."""

    data_kinds = ("labelled_text", "preferences")

    def __init__(self, label_smoothing: Share = 0.0, share_prompt: bool | None = None) -> None:
        self._classes, self.f1 = Classification(label_smoothing), MacroF1()
        self.share_prompt = share_prompt  # which `fit_to` leaves open unless there are pairs
        self.turns_dropout_off = share_prompt is not None  # or a margin would be partly noise

    def fit_to(self, model: nn.Module, data: Any) -> dict[str, Any]:
        if getattr(model, "get_output_embeddings", lambda: None)() is not None:
            raise ShoalError(
                f"{type(model).__name__} predicts tokens, and not a label for each text.\n"
                "Try model=hf_text_classifier, with a model.name."
            )
        if self._classes.label_smoothing and getattr(data, "label_type", "class") != "class":
            raise ShoalError("Only a single class can be smoothed.\nTry task.label_smoothing=0.")
        if getattr(data, "kind", None) != "preferences":
            return {"share_prompt": None}
        shares = shared_prompt.decide(self.share_prompt, model, data, _scores_of_answers, 1)
        return {"share_prompt": shares}

    def fine_tuning_defaults(self, model: nn.Module, data: Any) -> dict[str, Any]:
        if getattr(data, "kind", None) == "preferences":  # which overfit in a second epoch
            return {"monitor": "val_accuracy", "optimizer.lr": 2e-5}
        has_classes = getattr(data, "label_type", None) in ("class", "classes")
        return {"trainer.max_epochs": 3} | ({"monitor": "val_f1"} if has_classes else {})

    def split_batch(self, batch: Any) -> tuple[Any, Tensor | None]:
        if "reference" not in batch if isinstance(batch, dict) else True:
            return split_batch(batch)
        if self.share_prompt:
            return {"shared": batch["shared_whole"]}, None
        return {key: batch[key].flatten(0, 1) for key in ("input_ids", "attention_mask")}, None

    def run_model(self, model: nn.Module, input: Any) -> Any:
        if isinstance(input, dict) and "shared" in input:
            return _scores_of_answers(model, input["shared"])
        return call_model(model, input)

    @reads_predictions
    def loss(self, output: Tensor, target: Tensor | None) -> Any:
        if target is None:
            chosen, rejected = at_least_float32(output).reshape(-1, 2).unbind(1)
            margins = chosen - rejected
            each = {
                "loss": -F.logsigmoid(margins),
                "accuracy": margins > 0,
                "margin": margins.detach(),
            }
            return {name: (values.sum(), len(values)) for name, values in each.items()}
        if not target.is_floating_point():
            return self._classes.loss(output, target)
        if target.dim() == 1:
            return Regression().loss(output, target)
        logits = at_least_float32(output)
        return ((1 - target) * logits - F.logsigmoid(logits)).sum(), target.numel()

    def metrics(self, output: Any, target: Tensor | None) -> dict[str, Any]:
        logits = predictions_in(output)
        if target is None or (target.is_floating_point() and target.dim() == 1):
            return {} if target is None else Regression().metrics(logits, target)
        if target.is_floating_point():
            predicted, true = logits > 0, target > 0.5
        else:
            classes = torch.arange(logits.shape[1], device=logits.device)
            predicted, true = logits.argmax(1)[:, None] == classes, target[:, None] == classes
        self.f1.update(predicted, true)
        return {"accuracy": ((predicted == true).all(1).sum(), len(target)), "f1": self.f1}
