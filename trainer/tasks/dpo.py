"""`task=dpo`: direct preference optimisation, against scores that the reference gave beforehand."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from shoal.strategies.data.batches import IGNORED
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.row_losses import row_losses
from shoal.trainer.outputs import predictions_in, reads_predictions
from shoal.trainer.tasks import shared_prompt


class Answers(NamedTuple):
    tokens: Tensor  # the target at each position of the model's rows
    parts: Tensor | None  # under a shared prompt: 1 in the chosen answer, and 2 in the rejected one
    reference: Tensor  # B, 2: the bits of the reference's log-probability of each answer


def _run_shared(model: nn.Module, rows: Tensor) -> Any:
    return model(**shared_prompt.arguments(rows))


def _log_probabilities(tokens: Tensor, logits: Tensor) -> Tensor:
    return -F.cross_entropy(logits, tokens, reduction="none")


class DPO:
    """`beta` scales the rewards. `share_prompt` puts both answers in one row, after one prompt."""

    data_kinds = ("preferences",)
    needs_reference = True
    turns_dropout_off = True  # or the first rewards would be noise

    def __init__(
        self,
        beta: Annotated[float, Field(gt=0)] = 0.1,
        loss_type: Literal["sigmoid", "ipo"] = "sigmoid",
        share_prompt: bool | None = None,
        fuse_head: bool = True,
    ) -> None:
        self.beta, self.loss_type, self.share_prompt = beta, loss_type, share_prompt
        self.fuse_head = fuse_head

    def fit_to(self, model: nn.Module, data: Any) -> dict[str, Any]:
        if getattr(data, "kind", None) != "preferences":
            raise ShoalError("task=dpo needs pairs of answers.\nTry data=preferences.")
        has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if has_decoder or not getattr(model, "can_generate", lambda: True)():
            raise ShoalError(
                f"{type(model).__name__} is not a causal language model.\n"
                "Try model=hf_causal_lm, or for a reward model task=text_classification."
            )
        return {
            "share_prompt": shared_prompt.decide(self.share_prompt, model, data, _run_shared, 3)
        }

    def fine_tuning_defaults(self, model: nn.Module, data: Any) -> dict[str, Any]:
        return {"optimizer.lr": 2.5e-6}

    def split_batch(self, batch: dict[str, Tensor]) -> tuple[dict[str, Tensor], Answers]:
        if self.share_prompt:
            *_, parts, targets = batch["shared"].unbind(1)
            return shared_prompt.arguments(batch["shared"]), Answers(
                targets, parts, batch["reference"]
            )
        rows = {key: batch[key].flatten(0, 1) for key in ("input_ids", "attention_mask")}
        return rows, Answers(batch["targets"].flatten(0, 1), None, batch["reference"])

    def run_model(self, model: nn.Module, input: dict[str, Tensor]) -> Any:
        """Padding on the right needs no mask, but in a balancing loss."""
        has_router = getattr(getattr(model, "config", None), "output_router_logits", False)
        return model(**input) if self.share_prompt or has_router else model(input["input_ids"])

    def log_probabilities(self, output: Any, answers: Answers) -> Tensor:
        """Of each pair's two answers."""
        logits, tokens = predictions_in(output).flatten(0, 1), answers.tokens
        each = row_losses(_log_probabilities, tokens.flatten(), logits).view_as(tokens)
        return self._by_answer(each, answers)

    def _by_answer(self, values: Tensor, answers: Answers) -> Tensor:
        if answers.parts is None:
            return values.sum(1).view(-1, 2)
        return torch.stack([(values * (answers.parts == part)).sum(1) for part in (1, 2)], 1)

    @reads_predictions
    def loss(self, output: Tensor, answers: Answers) -> dict[str, tuple[Tensor, int]]:
        own = self.log_probabilities(output, answers)
        ratios = own - answers.reference.view(torch.float64).to(own.dtype)
        if self.loss_type == "ipo":
            means = ratios / self._by_answer(answers.tokens != IGNORED, answers).clamp(min=1)
            losses = (means[:, 0] - means[:, 1] - 1 / (2 * self.beta)).square()
        else:
            losses = -F.logsigmoid(self.beta * (ratios[:, 0] - ratios[:, 1]))
        chosen, rejected = (self.beta * ratios.detach()).unbind(1)
        each = {"loss": losses, "accuracy": chosen > rejected, "margin": chosen - rejected}
        each |= {"reward_chosen": chosen, "reward_rejected": rejected}
        return {name: (values.sum(), len(values)) for name, values in each.items()}
