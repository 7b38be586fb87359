"""Which steps run without their logits, and that all give what plain torch does."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from cases import make_trainer
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from shoal.models import TransformerLM
from shoal.strategies.model import row_losses
from shoal.strategies.verification.plain import PlainStrategy
from shoal.trainer.tasks import LanguageModel
from shoal.trainer.worker.lightning_module import ConfiguredModule

SIZES = {"vocab_size": 80, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 16, "pad_token_id": 0, "head_dim": 8}
TOKENS = torch.randint(16, (5, 6), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
BATCHES = {None: (TOKENS, LABELS.roll(-1, 1)), "labels": {"input_ids": TOKENS, "labels": LABELS}}


def hf(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


class Afterwards(TransformerLM):
    def __init__(self, change):
        super().__init__(80, 6, 1, 16)
        self.change = change

    def forward(self, tokens):
        return self.change(self, super().forward(tokens))


def keep(model, logits):
    model.latest = logits
    return logits


def loader(argument):
    return DataLoader([BATCHES[argument]], batch_size=None)


def module_of(model, argument=None, task=None):
    spec = SimpleNamespace(target_argument=argument, masks_padding=False)
    module = ConfiguredModule(spec, model, task or LanguageModel(label_smoothing=0.1))
    module.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0)
    return module


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def plain_step(model, argument, task):
    module = module_of(model := copy.deepcopy(model), argument, task)
    input, target = module.split_batch(BATCHES[argument])
    loss = module.loss(model(**input) if argument else model(input), target)
    (loss := torch.div(*loss) if isinstance(loss, tuple) else loss).backward()
    return loss.detach(), gradients(model)


def fuses(model, argument=None, task=None, **strategy):
    """Whether a step is fused. Its loss and gradients must be those of plain torch either way."""
    expected, found = plain_step(model, argument, task), {}
    module = module_of(model, argument, task)
    module.on_after_backward = lambda: found.update(gradients(model))
    trainer = make_trainer(strategy, precision="32-true")
    trainer.fit(module, loader(argument))
    torch.testing.assert_close((trainer.callback_metrics["train_loss"], found), expected)
    return trainer.strategy.has_fused_head


SPLITS = [{}, {"chunks": 2}, {"chunks": 3, "checkpoint": "always"}]
MIXTURE = {"num_local_experts": 2, "num_experts_per_tok": 2, "output_router_logits": True}


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize(
    ("kind", "options", "argument", "is_fused"),
    [
        ("llama", {}, "labels", True),
        ("qwen3", {"tie_word_embeddings": True}, None, True),
        ("mixtral", MIXTURE, None, True),
        ("mixtral", MIXTURE, "labels", True),
        ("gemma2", {}, None, False),  # caps its logits
        ("cohere", {}, "labels", False),  # scales them
    ],
)
def test_transformers_models(kind, options, argument, is_fused, split):
    torch.manual_seed(0)
    assert fuses(model := hf(kind, **options), argument, **split) == is_fused
    assert model(TOKENS, labels=TOKENS).loss > 0  # and the model is whole again


def shrink_head(model, logits):
    model.get_output_embeddings().weight.data.mul_(0.5)
    return logits


def replace_head(model, logits):
    weight = model.get_output_embeddings().weight
    weight.data = weight.data / 2
    return logits


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("change", [shrink_head, replace_head])
def test_a_head_that_is_written_to_before_its_loss_is_not_fused(change, split):
    torch.manual_seed(0)
    assert not fuses(Afterwards(change), **split)


class LaterChanges(transformers.LlamaForCausalLM):
    """Its first batches are as plain as can be."""

    is_late = False

    @functools.wraps(transformers.LlamaForCausalLM.forward)
    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels=hide_ones(labels) if self.is_late else labels)
        if self.is_late and output.loss is not None:
            output.loss = output.loss + output.logits.logsumexp(-1).square().mean()
        return output


def hide_ones(labels):
    return labels.masked_fill(labels % 3 == 1, -100)


def subclassed(model):
    model.__class__, model.is_late = LaterChanges, True


def hooked(model):
    def hook(_, args, kwargs):
        return args, kwargs | {"labels": hide_ones(kwargs["labels"])}

    model.register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize("change", [subclassed, hooked])
def test_code_round_a_models_own_loss_gets_its_labels_and_its_loss(change):
    change(model := hf("llama"))
    assert fuses(model, "labels", chunks=2) == (change is hooked)


def test_the_reference_of_verify_makes_the_logits():
    trainer = Trainer(strategy=PlainStrategy(), accelerator="cpu", max_steps=1, barebones=True)
    trainer.fit(module_of(TransformerLM(80, 6, 1, 16)), loader(None))
    assert not trainer.strategy.has_fused_head


def test_a_task_can_turn_it_off_and_one_with_its_own_loss_has_it():
    class Own:
        def loss(self, logits, target):
            return F.cross_entropy(logits.flatten(0, 1), target.flatten(), label_smoothing=0.1)

    tasks = [LanguageModel(0.1), LanguageModel(0.1, fuse_head=False), Own()]
    assert [fuses(TransformerLM(80, 6, 1, 16), task=task) for task in tasks] == [True, False, True]


def test_a_hook_sees_the_logits_of_the_whole_batch():
    model, seen = TransformerLM(80, 6, 1, 16), []
    model.head.register_forward_hook(lambda *given: seen.append(given[-1].detach().mean((1, 2))))
    assert not fuses(model, chunks=2)
    torch.testing.assert_close(seen[1], seen[0])


def masked(_, logits):
    logits[..., 0] = -1e4
    return logits


def with_z_loss(_, logits):
    return {"logits": logits, "aux_loss": logits.view(-1, logits.size(-1)).logsumexp(1).mean()}


def clamping_gradients(_, logits):
    if logits.requires_grad:
        logits.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return logits


def peeking(_, logits):
    with torch.no_grad():
        assert logits.argmax(-1).max() > 16
    return logits


class HalfTheGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad / 2)


def after_a_change_in_place(_, logits):
    logits[0].mul_(3)
    return HalfTheGradient.apply(logits)


def through_memory(_, logits):
    return logits * torch.tensor(logits).std() * max(logits.tolist()[0][0])


def through_data(_, logits):
    logits.data.clamp_(-0.1, 0.1)
    return logits


USES = [through_data, masked, with_z_loss, clamping_gradients, peeking, lambda _, x: x / 2]
USES += [after_a_change_in_place, through_memory, keep]


@pytest.mark.parametrize(("change", "split"), [(c, SPLITS[i % 3]) for i, c in enumerate(USES * 2)])
def test_a_model_that_uses_its_logits_gets_them(change, split):
    model = Afterwards(change)
    model.config = SimpleNamespace(aux_loss_coef=0.1)
    assert not fuses(model, **split) or change is peeking


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_the_heads_input_and_bias_may_change_after_its_call(split):
    class Overwrites(TransformerLM):
        def forward(self, tokens):
            bias, hidden = self.head.out.bias.data, self.embed(tokens).clone()
            logits = self.head.out(hidden)
            hidden.zero_(), bias.neg_()
            return logits

    model = Overwrites(80, 6, 1, 16)
    model.head.requires_grad_(False).out.bias.normal_()
    assert not fuses(model, **split)  # it calls a layer within the head's block


class ByTokens:
    """Each token's loss, through `change`. A linear one lets the backward pass compute them."""

    def __init__(self, change):
        self.change = change

    def loss(self, logits, target):
        each = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none")
        return self.change(each.view_as(target)).mean()


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("change", [lambda x: x * torch.arange(6), lambda x: x.sum(1).sqrt()])
def test_losses_for_each_token_need_no_logits(change, is_frozen, split, monkeypatch):
    monkeypatch.setattr(row_losses, "_SMALLEST_TILE", 1)
    (model := TransformerLM(80, 6, 1, 16)).head.out.requires_grad_(not is_frozen)
    assert fuses(model, task=ByTokens(change), **split)
