"""Steps that need the whole batch, or keep state, and a module that runs one of them."""

import copy
import os
import warnings
from types import SimpleNamespace
from unittest import mock

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from cases import even_balance, held_weights, make_trainer
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, TensorDataset

from shoal.strategies.errors import ShoalError, ShoalWarning

WIDTH = 5
STEPS, PASSES, REFUSED, SETTINGS_OF = {}, {}, {}, {}


def step(passes=None, refusal=None, **settings):
    """`settings` go to the Trainer, but for `hooks`, which the module gets as methods."""

    def enter(function):
        name = function.__name__
        STEPS[name], SETTINGS_OF[name] = function, settings
        (REFUSED if refusal else PASSES)[name] = refusal or passes
        return function

    return enter


class Switched(nn.Linear):
    """Like a layer with an adapter, which a context manager turns off."""

    is_on = True

    def forward(self, x):
        return x + super().forward(x).tanh() * (1.0 if self.is_on else 0.25)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


SETTINGS = SimpleNamespace(width=1.0)


class Quirks(nn.Linear):
    """Reads shared settings. With a `quirk`, it needs the whole batch in a way that is rare."""

    gain = 1.0

    def __init__(self, quirk=None):
        super().__init__(WIDTH, WIDTH)
        self.quirk, self.config = quirk, SimpleNamespace(shift=0.0)

    def forward(self, x):
        y = super().forward(x) * self.gain * SETTINGS.width + self.config.shift
        if self.quirk == "hook" and y.requires_grad:
            y.register_hook(lambda grad: grad / (0.1 + grad.norm()))
        y = y * self.outside[0] if self.quirk == "outside" else y
        return y / y.max().clamp(min=2.5) if self.quirk == "limit" else y


class PackedMean(torchmetrics.MeanMetric):
    factor = 1

    def update(self, values):
        super().update(self.factor * values.data)


class Module(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.seen, self.state, self.kept = name, 0, None, []
        self.blocks = nn.ModuleList(Switched(WIDTH, WIDTH) for _ in range(4))
        self.lstm, self.centring = nn.LSTM(WIDTH, WIDTH, batch_first=True), Centring(WIDTH, WIDTH)
        self.quirks = nn.ModuleList(map(Quirks, (None, "hook", "hook", "limit", "outside")))
        # Only the optimizer knows these. The second differs by rank, as if by another seed.
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        values = torch.ones(WIDTH).double(), torch.tensor(1.5 + rank).double()
        self.outside = self.quirks[4].outside = [each.requires_grad_() for each in values]
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.accuracy, self.mean = (
            torchmetrics.Accuracy("multiclass", num_classes=WIDTH),
            PackedMean(),
        )
        self.register_buffer("bank", torch.randn(11, WIDTH))
        self.double()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def log(self, name, value, **options):
        if value is not None:
            super().log(name, value, **options)

    def training_step(self, batch, index):
        return STEPS[self.name](self, *batch)

    def validation_step(self, batch, index):
        loss = STEPS[self.name](self, *batch)
        self.log("val_loss", loss, batch_size=len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), *self.outside], 0.05)


def each_loss(module, x, y):
    return F.cross_entropy(module(x), y, reduction="none")


@step(passes=1)
def reads_its_loss(module, x, y):
    loss = F.cross_entropy(out := module(x), y)
    assert not loss.isnan()
    module.kept.append(loss.item())
    module.log("right", (out.argmax(1) == y).sum() / len(y))
    module.log("nothing", None)
    return loss


@step(passes=1)
def updates_metrics(module, x, y):
    module.log("accuracy", module.accuracy(out := module(x), y))
    module.mean.factor = module.seen = module.seen + 1
    module.mean.update(out.detach())
    module.log("mean", module.mean)
    return F.cross_entropy(out, y)


@step(passes=1)
def terms_with_their_own_counts(module, x, y):
    out = module(x)
    decay = sum(weight.abs().sum() for weight in module.blocks.parameters())
    return F.cross_entropy(out, y, ignore_index=2) + out[y != 3].square().mean() + decay / 100


@step(passes=1)
def root_of_an_error(module, x, y):
    return (module(x) - x.cos()).square().mean().sqrt()


@step(passes=1)
def mixes_the_batch_first(module, x, y):
    other, weights = torch.arange(len(x)).flip(0), x[:, 2].softmax(0)
    return each_loss(module, x.lerp(x[other], 0.2), y[other]) @ weights


@step(passes=1)
def counts_and_skips(module, x, y):
    module.seen += len(x)
    module.kept.append(
        torch.zeros(WIDTH, dtype=torch.long).scatter(0, *y.unique(return_counts=True))
    )
    loss = each_loss(module, x, y).sum() / module.seen
    return None if module.trainer.world_size == 1 and loss < 0 else loss


@step(passes=1)
def logs_a_quantile(module, x, y):
    module.log("largest", (losses := each_loss(module, x, y)).max())
    return losses.mean()


@step(passes=1)
def beside_a_reference(module, x, y):
    policy = each_loss(module, x, y)
    with torch.no_grad():
        for block in module.blocks:
            block.is_on = False
        reference = each_loss(module, x, y)
        for block in module.blocks:
            block.is_on = True
    return F.softplus(policy - reference).mean()


@step(passes=1)
def carries_an_lstms_state(module, x, y):
    state = module.state and tuple(part[:, : len(x)].contiguous() for part in module.state)
    out, state = module.lstm(module(x)[:, None], state if module.training else None)
    module.state = tuple(part.detach() for part in state)
    return F.cross_entropy(out[:, 0], y)


@step(passes=1)
def a_bank_of_earlier_outputs(module, x, y):
    out = module(x)
    loss = F.cross_entropy(out @ module.bank.T, y)
    module.bank = torch.cat([module.bank[len(out) :], out.detach().tanh()])
    return loss


@step(passes=1)
def changes_settings_between_calls(module, x, y):
    loss, mask, block = 0, np.ones(WIDTH), module.quirks[0]
    for turn in range(3):
        mask[turn], Quirks.gain, SETTINGS.width, block.config.shift = 0, 1 + turn, 3 - turn, turn
        loss = loss + each_loss(module, block(x * torch.from_numpy(mask)), y).mean()
    Quirks.gain = SETTINGS.width = 1.0
    return loss


@step(passes=1)
def keeps_an_inputs_gradient(module, x, y):
    module.kept.append(None if module.state is None else module.state.grad)
    module.state = x.clone().requires_grad_(module.training)
    return each_loss(module, module.state, y).mean()


@step(passes=2)
def blocks_that_clip_and_rescale(module, x, y):
    for block in module.quirks[1:4]:
        x = block(2 * x)
    return each_loss(module, x, y).mean()


@step(passes=1)
def selects_and_overwrites(module, x, y):
    out = module(x).clone()
    out[:, 1], out[out > 1] = -3.0, 1
    smoothed = F.cross_entropy(out, y, module.bank[0].abs(), label_smoothing=0.2)
    return smoothed + out[range(len(y)), y].mean() + out.masked_select(x > 0).mean()


@step(passes=1)
def draws_noise(module, x, y):
    return each_loss(module, x + torch.randn_like(x) * np.random.rand(), y).mean()


@step(passes=1)
def one_rank_reads(module, x, y):
    loss = F.cross_entropy(module(x), y)
    if module.local_rank == module.trainer.num_devices - 1:
        assert 0 < loss.item() < 100
    return loss


@step(passes=1)
def reads_one_term_and_adds_another(module, x, y):
    first = F.cross_entropy(module.blocks[0](x), y)
    module.kept.append(first.item())
    return first + module.blocks[1](x).square().mean()


@step(passes=2)
def similarities(module, x, y):
    a, b = module(x), module(x.sin())
    tables = [a @ b.T, torch.einsum("ik,jk->ij", a, b), F.cosine_similarity(a[:, None], b, dim=2)]
    return F.cross_entropy(sum(tables) / module.temperature, torch.arange(len(x)))


@step(passes=2)
def overlap_by_class(module, x, y):
    guess, truth = module(x).sigmoid(), F.one_hot(y, WIDTH)
    return -((guess * truth).sum(0) / (guess + truth).sum(0)).mean()


@step(passes=2)
def balancing_loss(module, x, y):
    gates = module(x).softmax(1)
    load = torch.bincount(gates.argmax(1), minlength=WIDTH) / len(x)
    return F.nll_loss(gates.log(), y) + (load * gates.mean(0)).sum()


@step(passes=2)
def replaces_a_weight_that_it_has_used(module, x, y):
    out = module(x) * module.temperature.exp()
    module.temperature.data = module.temperature.data / 2
    return (out @ out.T).tanh().mean()


@step(passes=2)
def worst_samples(module, x, y):
    return each_loss(module, x, y).sort().values[len(x) // 2 :].mean()


@step(passes=2)
def a_block_that_mixes(module, x, y):
    return F.cross_entropy(module(module.centring(module.blocks[0](x))), y)


@step(passes=2)
def packs_its_outputs(module, x, y):
    packed = rnn.pack_padded_sequence(module(x), y + 1, True, enforce_sorted=False)
    module.mean.update(packed._replace(data=packed.data.detach()))
    module.log("mean", module.mean)
    return packed.data.square().mean()


def gradient_norm(module):
    return sum((p.grad.norm() for p in module.parameters() if p.grad is not None), 0.0)


def note_norm(module, *_):
    module.kept.append(float(gradient_norm(module)))


@step(passes=1, gradient_clip_val=0.3, accumulate_grad_batches=2)
def trains_tensors_outside_the_module(module, x, y):
    return each_loss(module, module.quirks[4](x) * module.outside[1], y).mean()


@step(passes=1, accumulate_grad_batches=2)
def attacks_its_inputs(module, x, y):
    if not module.training:
        return each_loss(module, x, y).mean()
    shifts = [
        torch.zeros_like(x, requires_grad=True),
        torch.autograd.Variable(x / 9, requires_grad=True),
    ]
    assert all(shift.is_leaf and shift.requires_grad for shift in shifts)
    each_loss(module, x + shifts[0] - shifts[1], y).mean().backward()
    return each_loss(module, x + shifts[0].grad - 2 * shifts[1].grad, y).mean()


@step(passes=1, accumulate_grad_batches=2, max_epochs=2)
def reads_earlier_gradients(module, x, y):
    loss = each_loss(module, x, y).mean()
    module.kept.append(loss.item())
    module.blocks.to(x.device)
    note_norm(module)
    return loss


def clamp_first_gradient(module):
    module.blocks[0].weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))


@step(passes=1, accumulate_grad_batches=3, hooks={"on_train_start": clamp_first_gradient})
def weighs_by_a_gradients_norm(module, x, y):
    if module.training:
        module(x).square().mean().backward()
    return each_loss(module, x, y).mean() / (1 + gradient_norm(module))


@step(passes=1, accumulate_grad_batches=3)
def starts_to_zero_gradients_late(module, x, y):
    module.seen += module.training
    if module.seen == 2 and module.training:
        module.blocks[0].zero_grad()
        module(x).square().mean().backward()
        module.kept.append(float(module.blocks[0].weight.grad.norm()))
    return each_loss(module, x, y).mean()


@step(passes=1)
def starts_to_move_its_blocks_late(module, x, y):
    if module.global_step == 2:
        module.blocks.to(x.device)
    return each_loss(module, x, y).mean()


@step(passes=1, inference_mode=False, accumulate_grad_batches=2, val_check_interval=1)
def differentiates_in_validation(module, x, y):
    if not module.training:
        with torch.enable_grad():
            each_loss(module, x, y).mean().backward()
        note_norm(module)
    return each_loss(module, x, y).mean()


def halve_gradients(module, *_):
    for parameter in (p for p in module.parameters() if p.grad is not None):
        parameter.grad.mul_(0.5)


@step(passes=1, hooks={"on_before_zero_grad": note_norm, "optimizer_zero_grad": halve_gradients})
def zeroes_in_its_own_way(module, x, y):
    return each_loss(module, x, y).mean()


def clip_and_note(module, *_):
    module.kept.append(float(nn.utils.clip_grad_norm_(module.parameters(), 0.5)))


def end_epoch_early(module, batch, index):
    note_norm(module)
    return -1 if (module.current_epoch, index) == (0, 1) else None


def step_without_closure(module, epoch, index, optimizer, closure):
    closure()
    optimizer.step()


def keep_weights(module):
    module.best = copy.deepcopy(module.state_dict())


def rewind(module):
    module.load_state_dict(module.best)


def ordinary(module, x, y):
    return each_loss(module, x, y).mean()


TWO_EPOCHS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.4, "max_epochs": 2}
for name, hooks in {
    "clips_between_batches": {"on_train_batch_end": clip_and_note},
    "ends_an_epoch_early": {"on_train_batch_start": end_epoch_early},
    "looks_before_the_backward_pass": {"on_before_backward": note_norm},
    "calls_the_closure_itself": {"optimizer_step": step_without_closure},
    "copies_its_state_dict": {"on_train_epoch_start": keep_weights, "on_train_end": rewind},
}.items():
    STEPS[name], PASSES[name], SETTINGS_OF[name] = ordinary, 1, TWO_EPOCHS | {"hooks": hooks}


def overwrite_what_was_used(module):
    for weight in (module.blocks[1].weight, module.blocks[3].weight, module.temperature):
        weight.data.mul_(0.9)
    module.bank.data.add_(0.1)


@step(passes=1)
def writes_behind_autograds_back(module, x, y):
    out = module(x)
    loss = F.cross_entropy(out @ module.bank.T / module.temperature + out[:, :1], y)
    loss = loss + (out @ module.blocks[1].weight.T).tanh().mean()
    overwrite_what_was_used(module)
    return loss + each_loss(module, x, y).mean()


@step(passes=2)
def writes_after_reading_its_loss(module, x, y):
    loss = F.cross_entropy(module(x) @ module.bank.T, y)
    module.kept.append(loss.item())
    overwrite_what_was_used(module)
    return loss


@step(passes=1)
def copies_a_block(module, x, y):
    with torch.no_grad():
        targets = copy.deepcopy(module.lstm)(x[:, None])[0][:, 0]
    return F.mse_loss(module(x), targets)


@step(refusal="within a transform of torch.func")
def transforms_the_model(module, x, y):
    return sum(torch.func.jvp(module, (x,), (x,))).mean()


@step(refusal="forward-mode differentiation")
def has_dual_tensors(module, x, y):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x)))).mean()


def note_importance(module, _):
    pairs = ((p, p.grad) for p in module.blocks.parameters())
    module.anchors = [(grad.square(), p.detach().clone()) for p, grad in pairs]


@step(passes=1, hooks={"on_before_optimizer_step": note_importance})
def stays_near_important_weights(module, x, y):
    pairs = zip(getattr(module, "anchors", ()), module.blocks.parameters(), strict=False)
    moves = ((importance * (anchor - p).square()).sum() for (importance, anchor), p in pairs)
    return each_loss(module, x, y).mean() + 100 * sum(moves)


@step(refusal="does something else on rank 1")
def differs_by_rank(module, x, y):
    return each_loss(module, x, y).mean() * (1 + module.local_rank)


@step(refusal="after it has read a value")
def hooks_too_late(module, x, y):
    loss = F.cross_entropy(out := module(x), y)
    module.kept.append(loss.item())
    out.register_hook(torch.neg)
    return loss


def keeps_a_view_of_a_weight(module, x, y):
    if module.state is None:
        module.state = module.blocks[0].weight[0]
    return each_loss(module, x + module.state.detach(), y).mean()


def lbfgs(module):
    return torch.optim.LBFGS(module.blocks.parameters(), lr=0.1, max_iter=3)


STEPS["lbfgs"] = ordinary
SETTINGS_OF["lbfgs"] = {"accumulate_grad_batches": 2, "hooks": {"configure_optimizers": lbfgs}}


def reads_a_gradient_late(module, x, y):
    if module.global_step == 2:
        note_norm(module)
    return each_loss(module, x, y).mean()


STEPS |= {"keeps_a_view": keeps_a_view_of_a_weight, "reads_late": reads_a_gradient_late}


def run(name, strategy=None):
    """What the run leaves. Without a `strategy`, none of Shoal is involved."""
    draw = torch.Generator().manual_seed(2)
    x, y = torch.randn(25, WIDTH, generator=draw).double(), torch.arange(25) * 7 % WIDTH
    with mock.patch.dict(os.environ):
        L.seed_everything(1, verbose=False)
        settings = dict(SETTINGS_OF.get(name, {}))
        kind = type("Module", (Module,), settings.pop("hooks", {}))
        return _fit(kind(name), x, y, strategy, settings)


def _fit(module, x, y, strategy, settings):
    said = []
    trainer = make_trainer(strategy, stock=strategy is None, **settings)
    trainer.strategy.inform = said.append
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            trainer.fit(module, *(DataLoader(TensorDataset(x, y), size) for size in (9, 7)))
        except ShoalError as error:
            return {"refusal": str(error), "steps": trainer.global_step}
    return {
        "weights": held_weights(trainer),
        "logged": dict(trainer.callback_metrics),
        "attributes": [module.seen, module.state, module.kept, module.outside],
        "passes": getattr(trainer.strategy, "passes", None),
        "said": said + [each.message for each in caught if each.category is ShoalWarning],
    }


def run_all(jobs):
    with even_balance():
        return [run(*job) for job in jobs]
