"""Jobs under tensor and context parallelism, for real ranks, and the same jobs in a plain loop."""

import copy
import functools

import cases
import lightning as L
import operator_calls
import split_models
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from shoal.strategies import ShoalError
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.sharding.dtensors import local
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import SplitTensor, whole
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.rules.placements import Rows

CLIP = 0.05


class Hooks(L.Callback):
    """It reads norms, keeps an average of the weights, and writes to some rows of each."""

    def on_train_start(self, trainer, module):
        self.average, self.norms = [p.detach().clone() for p in module.parameters()], []

    def on_before_optimizer_step(self, trainer, module, _):
        self.norms.append(float(nn.utils.get_total_norm([p.grad for p in module.parameters()])))

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        for own, weight in zip(self.average, module.parameters(), strict=True):
            own.lerp_(weight, 0.5)
            weight[1] *= 0.9

    @torch.no_grad()
    def on_train_end(self, trainer, module):
        for own, weight in zip(self.average, module.parameters(), strict=True):
            weight.add_(own * sum(self.norms))


def loaders(module):
    return [DataLoader(list(module.batches()), None)] * 2


def trainer_for(strategy, has_hooks=False, **options):
    callbacks, options = [Hooks()] * has_hooks, {"gradient_clip_val": CLIP} | options
    return cases.make_trainer(strategy, callbacks, stock=strategy is None, **options)


def outcome_of(trainer):
    held = {n: p for n, p in trainer.lightning_module.named_parameters() if type(p) is not Absent}
    return {
        "weights": cases.held_weights(trainer),
        "val_loss": trainer.callback_metrics["val_loss"].item(),
        "split": {
            name: tuple(local(p).shape)
            for name, p in held.items()
            if isinstance(p, DTensor) and "tensor" in p.device_mesh.mesh_dim_names
        },
    }


def train(name, strategy, options=()):
    module, options, said = split_models.build(name), dict(options), []
    resumes = options.pop("resumes", None)
    trainer = trainer_for(strategy, **options)
    trainer.strategy.inform = said.append
    trainer.fit(module, *loaders(module))
    if resumes is not None:
        trainer.save_checkpoint("split.ckpt")
        module, trainer = split_models.build(name), trainer_for(dict(resumes), max_epochs=2)
        trainer.fit(module, *loaders(module), ckpt_path="split.ckpt")
    return outcome_of(trainer) | {"said": said}


@functools.cache
def train_plainly(name, options=()):
    """Under stock Lightning, on one device."""
    module, options = split_models.build(name), dict(options)
    options |= {"max_epochs": 2} if options.pop("resumes", None) is not None else {}
    trainer = trainer_for(None, **options)
    trainer.fit(module, *loaders(module))
    return outcome_of(trainer)


def train_all(jobs):
    with cases.even_balance():
        return {key: train(*job) for key, job in jobs.items()}


class _Muon(split_models.Tokens):
    def configure_optimizers(self):
        return torch.optim.Muon([p for p in self.parameters() if p.dim() == 2])


class _Penalty(split_models.Images):
    def loss_of(self, batch):
        images = batch[0].requires_grad_()
        return torch.autograd.grad(self.model(images).sum(), images, create_graph=True)[0].sum()


REFUSED = {
    "muon": lambda: _Muon(split_models.build("shoal").model),
    "numpy": lambda: split_models.Tokens(
        split_models.GPT(split_models.WritesThroughNumpy(), split_models.Block())
    ),
    "penalty": lambda: _Penalty(split_models.ViT()),
    "convolutions": lambda: split_models.Images(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 4), nn.Flatten())
    ),
}


def refusal(name, strategy):
    """The error, and whether any weight has changed."""
    torch.manual_seed(0)
    before = copy.deepcopy(module := REFUSED[name]().double()).state_dict()
    try:
        (trainer := trainer_for(strategy)).fit(module, *loaders(module))
    except ShoalError as error:
        now = cases.held_weights(trainer)
        return str(error), any(not torch.equal(own, before[key]) for key, own in now.items())
    return "", True


def _results_of(call, x, axes=None, cuts=()):
    """The results of a call, and the gradient of a random sum of them."""
    leaf = given = x.clone().requires_grad_()
    if axes is not None:
        parts = [(axis, cut) for axis, cut in zip(axes.all, cuts, strict=True)]
        given = functools.reduce(lambda own, part: part[1].take(own, part[0].index), parts, leaf)
        for axis, cut in reversed(parts):
            given = SplitTensor(given, axis, cut)
    results = list(map(whole, operator_calls.flat(call(given))))
    torch.manual_seed(0)
    terms = [
        (own * torch.randn(own.shape, dtype=own.dtype)).real.sum()
        for own in results
        if own.requires_grad
    ]
    counts = axes is None or axes.is_first
    try:
        [grad] = torch.autograd.grad(sum(terms) * counts, leaf) if terms else [torch.zeros_like(x)]
    except RuntimeError as error:
        assert "derivative" in str(error), error  # noqa: PT017
        grad = torch.zeros_like(x)
    if axes is not None:
        dist.all_reduce(grad := grad.contiguous())
    return [*(own.detach() for own in results), grad]


def call_operators(tensor, context):
    """Makes every call of the table on a split tensor. Returns the faults, by the calls' names."""
    axes = Axes(tensor, context, Mesh(torch.device("cpu"), context=context, tensor=tensor))
    x = torch.rand(4, 4, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    faults = {}
    for number, (name, call) in enumerate(operator_calls.CALLS.items()):
        expected = _results_of(call, x)
        for dim in range(4):
            dims = dim, (dim + 1 + number % 3) % 4
            cuts = [Cut.even(d, 4, axis.size) for d, axis in zip(dims, axes.all, strict=False)]
            if axes.all[0].size == 2 and (number + dim) % 2:  # in sections, as a fused matrix is
                cuts[0] = Cut(Rows(dim, outer=2), (0, 1, 2))
            try:
                found = _results_of(call, x, axes, cuts)  # some are in float32
                torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
            except AssertionError as error:
                faults[f"{name}, under {cuts}"] = str(error)
    return faults


def dropout_masks():
    """Of a split tensor, and of a whole one after it."""
    ranks = dist.get_world_size()
    axis = Axes(ranks, 1, Mesh(torch.device("cpu"), tensor=ranks)).tensor
    torch.manual_seed(0)
    cut = Cut.even(0, 100 * ranks + 1, ranks)
    split = SplitTensor(cut.take(torch.ones(cut.bounds[-1]), axis.index), axis, cut)
    return torch.dropout(split, 0.5, True).part[:100], torch.dropout(torch.ones(100), 0.5, True)


def run_all(jobs, refused, axes):
    return {
        "jobs": train_all(jobs),
        "refusals": {key: refusal(*job) for key, job in refused.items()},
        "faults": call_operators(*axes),
        "masks": dropout_masks(),
    }
