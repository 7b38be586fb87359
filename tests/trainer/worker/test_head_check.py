"""Which models are run without their head, and that they then give what they would with it."""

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
from shoal.strategies import ShoalError
from shoal.strategies.head import fusion
from shoal.strategies.verification.plain import PlainStrategy
from shoal.trainer.tasks import LanguageModel
from shoal.trainer.worker.head_check import can_fuse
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


def fuses(model, argument=None, task=None):
    data = SimpleNamespace(train=loader(argument))
    return can_fuse(model, task or LanguageModel(), data, argument)


def step(model, argument=None, is_fused=True, precision="32-true", **strategy):
    """The loss and the gradients of one step, and the validation loss."""
    spec = SimpleNamespace(target_argument=argument, fuses_head=is_fused, masks_padding=False)
    module = ConfiguredModule(spec, model, LanguageModel(label_smoothing=0.1))
    module.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0)
    grads = {}
    module.on_after_backward = lambda: grads.update(
        {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    )
    trainer = make_trainer(strategy, precision=precision)
    trainer.fit(module, loader(argument), loader(argument))
    return dict(trainer.callback_metrics), grads


MIXTURE = {"num_local_experts": 2, "num_experts_per_tok": 2, "output_router_logits": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "argument"),
    [
        ("gpt2", {"resid_pdrop": 0.1}, None),
        ("llama", {}, "labels"),
        ("qwen3", {"tie_word_embeddings": True}, "labels"),
        ("mixtral", MIXTURE, None),
    ],
)
def test_transformers_models_give_the_same_without_their_logits(kind, options, argument):
    torch.manual_seed(0)
    model, widths = hf(kind, **options), set()
    assert fuses(model, argument)
    expected = step(model, argument, False, chunks=2)
    model.lm_head.register_forward_pre_hook(lambda layer, _: widths.add("forward" in vars(layer)))
    torch.testing.assert_close(step(model, argument, chunks=2, checkpoint="always"), expected)
    assert widths == {True}
    assert model(TOKENS, labels=TOKENS).loss > 0  # and the model is whole again


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (lambda: hf("gemma2"), None),  # caps its logits
        (lambda: hf("cohere"), "labels"),  # scales them
        (lambda: hf("mixtral", **MIXTURE), "labels"),  # adds to its own loss
        (lambda: Afterwards(lambda _, logits: logits.mul_(2)), None),
        (lambda: Afterwards(lambda _, x: {"logits": x, "aux": x.logsumexp(-1).mean()}), None),
        (lambda: Afterwards(keep), None),
    ],
)
def test_a_model_that_uses_its_logits_keeps_its_head(build, argument):
    assert not fuses(build(), argument)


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


def patched(model):
    own = model.forward
    model.forward = lambda input_ids, labels: own(input_ids, labels=hide_ones(labels))


@pytest.mark.parametrize("change", [subclassed, hooked, patched])
def test_code_round_a_models_own_loss_gets_its_labels_and_its_loss(change):
    before = step(model := hf("llama"), "labels", is_fused=False)
    change(model)
    expected = step(model, "labels", is_fused=False)
    assert expected[0]["val_loss"] != before[0]["val_loss"]
    torch.testing.assert_close(step(model, "labels"), expected)


def test_such_code_keeps_the_head_before_it_has_changed_anything():
    assert not fuses(LaterChanges(hf("llama").config), "labels")


@pytest.mark.parametrize("mask", [torch.Tensor.masked_fill, torch.Tensor.masked_fill_])
def test_a_mask_on_the_labels_is_found_though_it_hides_none_of_the_first(mask, monkeypatch):
    def forward(self, input_ids, labels):
        return own(self, input_ids, labels=mask(labels, input_ids == 79, -100))

    model, own = hf("llama"), transformers.LlamaForCausalLM.forward
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    monkeypatch.setattr(fusion, "_runs_only_transformers", bool)  # as if it were one of theirs
    assert not fuses(model, "labels")


def test_the_reference_of_verify_makes_the_logits():
    model, is_lazy = TransformerLM(80, 6, 1, 16), set()
    model.head.out.register_forward_pre_hook(lambda layer, _: is_lazy.add("forward" in vars(layer)))
    spec = SimpleNamespace(target_argument=None, fuses_head=True, masks_padding=False)
    module = ConfiguredModule(spec, model, LanguageModel())
    Trainer(strategy=PlainStrategy(), accelerator="cpu", barebones=True).validate(
        module, loader(None)
    )
    assert is_lazy == {False}


def test_a_task_that_wants_the_logits_gets_them():
    own_loss = type("Own", (LanguageModel,), {"loss": lambda _, x, y: F.cross_entropy(x, y)})
    scored = type("Scored", (LanguageModel,), {"metrics": lambda *_: {}})
    tasks = [LanguageModel(), LanguageModel(fuse_head=False), own_loss(), scored()]
    assert [fuses(TransformerLM(80, 6, 1, 16), task=task) for task in tasks] == [
        True,
        False,
        False,
        False,
    ]


def test_a_hook_sees_the_logits():
    model, widths = TransformerLM(16, 6, 1, 8), set()
    model.head.register_forward_hook(lambda *seen: widths.add(seen[-1].shape[-1]))
    step(model)
    assert widths == {16}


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


def scripted(_, logits):
    unit = torch.jit.CompilationUnit("def spread(x):\n  return x.mul_(2).logsumexp(-1).mean()\n")
    return {"logits": logits, "aux_loss": unit.spread(logits)}


def through_memory(_, logits):
    return logits * torch.tensor(logits).std() * max(logits.tolist()[0][0])


def dropping(_, logits):
    return F.dropout(logits, 0.5, inplace=True)


def through_data(_, logits):
    logits.data.clamp_(-0.1, 0.1)
    return logits


USES = [
    dropping,
    through_data,
    masked,
    with_z_loss,
    clamping_gradients,
    peeking,
    lambda _, x: x / 2,
]
USES += [after_a_change_in_place, scripted, through_memory]


@pytest.mark.parametrize("mode", ["never", "always"])
@pytest.mark.parametrize("change", USES)
def test_a_model_that_only_later_uses_its_logits_gets_them(change, mode):
    model = Afterwards(change)
    model.config = SimpleNamespace(aux_loss_coef=0.1)
    assert not fuses(model)
    expected = step(model, is_fused=False)
    for is_fused in (True, False) if mode == "always" else (True,):
        torch.testing.assert_close(step(model, None, is_fused, checkpoint=mode), expected)


def test_a_use_in_validation_alone_is_found():
    assert not fuses(Afterwards(lambda model, x: x if model.training else x / 2))


def test_the_heads_input_and_bias_may_change_after_its_call():
    class Overwrites(TransformerLM):
        def forward(self, tokens):
            bias, hidden = self.head.out.bias.data, self.embed(tokens).clone()
            logits = self.head.out(hidden)
            hidden.zero_(), bias.neg_()
            return logits

    model = Overwrites(80, 6, 1, 16)
    model.head.requires_grad_(False).out.bias.normal_()
    torch.testing.assert_close(step(model), step(model, is_fused=False))


def keep_a_second_call(model, logits):
    model.latest = model.head(model.embed(TOKENS))
    return logits


@pytest.mark.parametrize("change", [keep, keep_a_second_call])
def test_logits_that_are_kept_and_were_never_made_cannot_be_read(change):
    step(model := Afterwards(change))
    with pytest.raises(ShoalError, match=r"(?s)after their batch has ended.*fuse_head=false"):
        model.latest.sum()


def changing_the_weight(model, logits):
    model.head.out.weight.detach().mul_(2)
    return logits


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (changing_the_weight, "changes its head's weight"),
        (lambda _, x: x.unsqueeze_(0), "reshapes"),
    ],
)
def test_what_lazy_logits_cannot_follow_is_refused(change, words):
    with pytest.raises(ShoalError, match=f"(?s){words}.*fuse_head=false"):
        step(Afterwards(change))


def test_a_head_outside_autocast_stays_in_float32():
    class Precise(TransformerLM):
        def forward(self, tokens):
            hidden = self.embed(tokens)
            with torch.autocast("cpu", enabled=False):
                return self.head(hidden)

    model = Precise(80, 6, 1, 16)
    fused, plain = (step(model, None, is_fused, "bf16-mixed") for is_fused in (True, False))
    torch.testing.assert_close(fused, plain)


def test_a_model_that_gets_no_labels_is_not_asked_for_its_loss():
    model, asked = TransformerLM(80, 6, 1, 16), []
    model.__class__ = type("Asked", (TransformerLM,), {"loss_function": property(asked.append)})
    assert fuses(model)
    assert not asked
