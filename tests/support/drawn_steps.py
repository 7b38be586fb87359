"""Steps that are drawn from random operators on blocks' outputs, and a module that runs them.

One fit runs another step on each batch and changes no weight, so that it can hold hundreds of them.
"""

import random

import lightning as L
import torch
import torch.nn.functional as F
from cases import even_balance, make_trainer
from torch import nn
from torch.utils.data import DataLoader

from shoal.strategies.parallel.sharding.dtensors import whole
from shoal.strategies.parallel.stages.absent import Absent

WIDTH, LENGTH, BLOCKS = 4, 3, 4


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return (grad - grad.mean()) / 2


def _write_through_a_view(a, b, d):
    (own := a.clone()).select(d, 0).mul_(b.mean())
    return own


def _write_after_a_read(a, b, d):
    before = (own := a.clone()) + 1
    return before * own.add_(1).detach()


def _assign_by_a_mask(a, b, d):
    (own := a.clone())[b > 0.1] = 0.5
    own[(slice(None),) * d + (0,)] = -1
    return own


def _write_without_grad(a, b, d):
    own = a.clone()
    with torch.no_grad():
        own.mul_(b).clamp_(max=0.3)
    return own


def _with_a_hook(a, b, d):
    earlier = (own := a * 1).sin()
    if own.requires_grad:
        own.register_hook(lambda grad: grad.flip(d))
    return own + earlier


# Each takes two tensors, and a dimension of the first.
OPERATORS = [
    *(lambda a, b, d: a + b, lambda a, b, d: a * b, lambda a, b, d: a / (1 + b * b)),
    *(lambda a, b, d: 1 - 3 * a, lambda a, b, d: a.tanh(), lambda a, b, d: (a * a + 1).sqrt()),
    *(lambda a, b, d: a.detach() * b, lambda a, b, d: torch.where(a > 0.1, a, b)),
    *(lambda a, b, d: a.sum(d), lambda a, b, d: a.mean(d, True), lambda a, b, d: a.mean()),
    *(lambda a, b, d: a.logsumexp(d), lambda a, b, d: a.var(d), lambda a, b, d: a.amax(d)),
    *(lambda a, b, d: a.softmax(d), lambda a, b, d: a.cumsum(d), lambda a, b, d: a.roll(1, d)),
    *(lambda a, b, d: a.transpose(0, d), lambda a, b, d: a.flatten(0, d), lambda a, b, d: a[None]),
    *(lambda a, b, d: a.flatten(d), lambda a, b, d: a.reshape(b.shape), lambda a, b, d: a[1:]),
    *(lambda a, b, d: a.select(d, -1), lambda a, b, d: a.chunk(2, d)[-1], lambda a, b, d: a[::2]),
    *(lambda a, b, d: torch.cat([a, b], d), lambda a, b, d: torch.stack([a, b], d)),
    *(lambda a, b, d: a @ b.mT, lambda a, b, d: a.mT @ b, lambda a, b, d: a.expand_as(b)),
    *(lambda a, b, d: a.repeat_interleave(2, d), lambda a, b, d: F.pad(a, (1, 0))),
    *(lambda a, b, d: a[b > 0.1], lambda a, b, d: a[torch.arange(len(a)), -1]),
    *(lambda a, b, d: F.mse_loss(a, b.expand_as(a)), lambda a, b, d: F.normalize(a + 3, dim=d)),
    *(lambda a, b, d: F.layer_norm(a, a.shape[d:], eps=0.1), lambda a, b, d: a.clone().mul_(b)),
    *(lambda a, b, d: a * b.mean().item(), lambda a, b, d: a if b.sum() > 0.01 else -a),
    *(lambda a, b, d: a * len(a), lambda a, b, d: a + torch.ones_like(b) + b.new_ones(a.shape)),
    *(lambda a, b, d: a * torch.rand_like(a), lambda a, b, d: a[torch.randperm(len(a))]),
    *(lambda a, b, d: torch.fft.fft(a, dim=d).real, lambda a, b, d: Halve.apply(a)),
    lambda a, b, d: F.cross_entropy(a.flatten(1), (b.flatten(1)[:, 0] > 0.1).long()),
    *(_write_through_a_view, _write_after_a_read, _assign_by_a_mask, _with_a_hook),
    lambda a, b, d: F.scaled_dot_product_attention(a, b, b),
    lambda a, b, d: a.masked_select(b > 0.1),
    *(_write_without_grad, lambda a, b, d: F.cosine_similarity(a + 2, b + 1, d)),
]


class Drawn(L.LightningModule):
    """`programs` has a list of (operator, operand, operand, dimension) for each batch."""

    def __init__(self, programs):
        super().__init__()
        torch.manual_seed(0)
        self.programs, self.results = programs, []
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS))
        self.blocks, self.scale = nn.ModuleList(blocks), nn.Parameter(torch.randn(WIDTH))
        self.double()

    def tensors_of(self, x, program):
        tensors = [self.scale, x]
        for block in self.blocks:
            tensors.append(block(tensors[-1]))
        for operator, a, b, dim in program:
            if operator < len(OPERATORS):
                tensors.append(OPERATORS[operator](tensors[a], tensors[b], dim))
            else:
                tensors.append(self.blocks[operator - len(OPERATORS)](tensors[a]))
        return tensors

    def training_step(self, x, index):
        torch.manual_seed(index)
        *_, logged, kept, last = self.tensors_of(x, self.programs[index])
        self.log("logged", logged.sin().mean(), batch_size=1)
        self.kept = kept.detach()
        return (last.sin() + self.scale.sum()).mean() + kept.cos().sum() * (index % 2)

    def on_before_optimizer_step(self, optimizer):
        held = {k: p for k, p in self.named_parameters() if not isinstance(p, Absent)}
        result = {k: p.grad if p.grad is None else whole(p.grad).clone() for k, p in held.items()}
        self.results.append(result | {"kept": self.kept})

    def on_train_batch_end(self, outputs, *_):
        logged = self.trainer.callback_metrics["logged"]
        self.results[-1] |= {"loss": outputs["loss"], "logged": logged}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def batch_of(seed):
    """Some have as many samples as another dimension has places."""
    samples = (7, 5, WIDTH, LENGTH, 8)[seed % 5]
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(samples, LENGTH, WIDTH, dtype=torch.float64, generator=generator)


def draw(seed, module):
    """A program that plain torch can run and differentiate."""
    rng, program = random.Random(seed), []
    for _ in range(rng.randint(1, 7)):
        while True:
            count = 2 + BLOCKS + len(program)
            operands = count - rng.choice([1, 1, 1, 2, 3]), rng.randrange(count)
            step = rng.randrange(len(OPERATORS) + BLOCKS), *operands, rng.choice([0, 0, 1, 2, -1])
            try:
                tensors = module.tensors_of(batch_of(seed), [*program, step])
                sum(tensor.sum() for tensor in tensors).backward()
            except (RuntimeError, IndexError, TypeError, ValueError):
                continue
            if 0 < tensors[-1].numel() < 5000 and tensors[-1].abs().max() < 1e3:
                break
        program.append(step)
    return program


def run(seeds, strategy=None):
    """Each step's gradients, loss, logged value and attribute; by default, Lightning's own."""
    example = Drawn([])
    module = Drawn([draw(seed, example) for seed in seeds])
    loader = DataLoader([batch_of(seed) for seed in seeds], batch_size=None)
    with even_balance():
        make_trainer(strategy, stock=strategy is None).fit(module, loader)
    return module.results


def run_all(jobs):
    return [run(*job) for job in jobs]
