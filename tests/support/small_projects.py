"""Small versions of what public Lightning projects do, each as its authors would write it."""

import copy
import itertools
import os
import pickle
import random
import tempfile
import warnings
from types import SimpleNamespace
from unittest import mock

import lightning as L
import pytorch_lightning as old
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import even_balance, held_weights, make_trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.distributed import get_world_size
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from shoal.strategies.errors import ShoalError, ShoalWarning

PROJECTS, REFUSED = {}, {}


def project(kind):
    PROJECTS[kind.__name__] = kind
    return kind


def refused(words):
    return lambda kind: (REFUSED.update({kind.__name__: words}), project(kind))[1]


def mlp(*sizes):
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.Tanh())))


def points(count=19, size=8, **options):
    return DataLoader(TensorDataset(torch.randn(count, 4), torch.randn(count, 2)), size, **options)


class Regression:
    def __init__(self):
        super().__init__()
        self.net, self.notes = mlp(4, 6, 6, 6, 2), []

    def forward(self, x):
        return self.net(x)

    def data(self):
        return points(shuffle=True)

    def training_step(self, batch, index):
        self.log("loss", loss := F.mse_loss(self(batch[0]), batch[1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Base(Regression, L.LightningModule):
    pass


@project
class OldPackage(Regression, old.LightningModule):
    def on_train_epoch_end(self):
        self.notes.append(self.trainer.callback_metrics["loss"].item())


# Manual optimisation


@project
class Gan(Base):
    """As in Lightning's tutorial."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.critic = False, mlp(2, 5, 5, 1)

    def judge(self, x, label):
        return F.binary_cross_entropy_with_logits(self.critic(x), torch.full((len(x), 1), label))

    def training_step(self, batch, index):
        (of_net, of_critic), noise = self.optimizers(), torch.randn(len(batch[1]), 4)
        self.toggle_optimizer(of_net)
        self.latest = self(noise)
        self.log("made", loss := self.judge(self(noise), 1.0))
        self.manual_backward(loss)
        of_net.step()
        of_net.zero_grad()
        self.untoggle_optimizer(of_net)
        self.toggle_optimizer(of_critic)
        loss = (self.judge(batch[1], 1.0) + self.judge(self(noise).detach(), 0.0)) / 2
        self.manual_backward(loss)
        self.clip_gradients(of_critic, 0.01, "norm")
        of_critic.step()
        of_critic.zero_grad()
        self.untoggle_optimizer(of_critic)
        for scheduler in self.lr_schedulers():
            scheduler.step()
        self.notes += [self.latest.sum().item(), loss.item()]

    def configure_optimizers(self):
        own = [torch.optim.Adam(part.parameters(), 0.01) for part in (self.net, self.critic)]
        return own, [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in own]


@project
class Dcgan(Gan):
    """One batch of fakes serves both losses, and the critic's has two backward passes."""

    def training_step(self, batch, index):
        of_net, of_critic = self.optimizers(use_pl_optimizer=index != 1)
        self.critic.zero_grad()
        score = self.critic(batch[1])
        F.softplus(-score).mean().backward()
        fake = self(torch.randn(len(score), 4))
        self.manual_backward(self.judge(fake.detach(), 0.0))
        self.notes.append(nn.utils.clip_grad_norm_(self.critic.parameters(), 0.05).item())
        of_critic.step()
        for weight in self.critic.parameters():
            weight.data.clamp_(-0.4, 0.4)
        of_net.zero_grad(set_to_none=False)
        self.manual_backward(loss := self.judge(fake, 1.0))
        of_net.step()
        self.log_dict({"score": score.mean(), "fake": fake.std()})
        return loss


@project
class GradientPenalty(Gan):
    def training_step(self, batch, index):
        (of_net, of_critic), real = self.optimizers(), batch[1]
        fake, share = self(torch.randn(len(real), 4)), torch.rand(len(real), 1)
        mixed = (share * real + (1 - share) * fake.detach()).requires_grad_(True)
        score = self.critic(mixed)
        [slope] = torch.autograd.grad(score, mixed, torch.ones_like(score), create_graph=True)
        gap = self.critic(fake.detach()).mean() - self.critic(real).mean()
        of_critic.zero_grad()
        self.manual_backward(gap + 10 * (slope.norm(dim=1) - 1).square().mean())
        of_critic.step()
        of_net.zero_grad()
        self.manual_backward(-self.critic(fake).mean())
        of_net.step()


@project
class ByHand(Base):
    """Accumulates by hand, retains a graph, and passes a closure."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        def closure():
            out = self(batch[0])
            self.manual_backward(F.mse_loss(out, batch[1]), retain_graph=True)
            self.manual_backward(loss := (out @ out.T).square().mean())
            return loss

        if index % 2:
            self.optimizers().step(closure)
            self.optimizers().zero_grad()
        else:
            self.notes.append(closure().item())

    def on_before_optimizer_step(self, optimizer):
        self.notes.append(nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())


@refused("whose weights an optimizer has changed")
class StaleGraph(ByHand):
    def training_step(self, batch, index):
        self.manual_backward(loss := F.mse_loss(self(batch[0]), batch[1]), retain_graph=True)
        self.optimizers().step()
        self.manual_backward(loss)


@project
class TruncatedThroughTime(ByHand):
    def training_step(self, batch, index):
        state = torch.zeros_like(batch[1])
        for part in batch[0].split(2, 1):
            self.optimizers().zero_grad()
            state = self(torch.cat([part, state], 1))
            self.manual_backward(F.mse_loss(state, batch[1]))
            self.optimizers().step()
            state = state.detach()


# Teachers


@project
class TeacherInHook(Base):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def pairs(self):
        return zip(self.teacher.parameters(), self.net.parameters(), strict=True)

    def follow(self, form):
        for slow, fast in self.pairs():
            if form == 0:
                slow.data = 0.9 * slow.data + 0.1 * fast.data
            elif form == 1:
                slow.data.mul_(0.8).add_(0.2 * fast.detach())
        if form == 2:
            with torch.no_grad():
                torch._foreach_lerp_(*map(list, zip(*self.pairs(), strict=True)), 0.3)

    def training_step(self, batch, index):
        return F.mse_loss(self(batch[0]), batch[1] + self.teacher(batch[0].flip(1)))

    def on_train_batch_end(self, outputs, batch, index):
        self.follow(index)

    def on_train_epoch_end(self):
        self.teacher.load_state_dict(self.net.state_dict())


@project
class TeacherAsVector(TeacherInHook):
    def follow(self, form):
        slow, fast = (nn.utils.parameters_to_vector(own) for own in zip(*self.pairs(), strict=True))
        nn.utils.vector_to_parameters((slow + fast).detach() / 2, self.teacher.parameters())


@project
class NewParts(TeacherInHook):
    """A new target network in each epoch, and a new head: in the run, and before another."""

    def on_train_epoch_start(self):
        if self.current_epoch:
            self.net[6] = nn.Linear(6, 2).double()
            self.trainer.optimizers[0].add_param_group({"params": self.net[6].parameters()})
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def after_fit(self, strategy):
        self.net[4] = nn.Linear(6, 6)
        _fit(self, strategy, epochs=1)


@project
class TeacherInOptimizerStep(TeacherInHook):
    on_train_batch_end = L.LightningModule.on_train_batch_end

    def optimizer_step(self, epoch, index, *rest):
        super().optimizer_step(epoch, index, *rest)
        self.follow(index)


@project
class TeacherInStep(TeacherInHook):
    on_train_batch_end = L.LightningModule.on_train_batch_end

    def training_step(self, batch, index):
        self.follow(index)
        return super().training_step(batch, index)


@project
class UsesItsStatistics(Base):
    """BatchNorm is exact only in one micro-batch, so the tests give it that."""

    def __init__(self):
        super().__init__()
        self.net[1], self.net[5] = nn.BatchNorm1d(6), nn.BatchNorm1d(6)

    def training_step(self, batch, index):
        with torch.no_grad():
            before = self.eval()(batch[0])
        out = self.train()(batch[0])
        self.notes.append(self.net[5].running_mean.data.sum().item())
        self.train()(batch[0] + 1)
        after = self.eval()(batch[0])
        return F.mse_loss(out + before - after / 2, batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


# Hooks


@project
class HooksDrawAndRead(Base):
    def on_fit_start(self):
        nn.init.trunc_normal_(self.net[0].weight, std=1.5)
        nn.init.orthogonal_(self.net[2].weight)
        nn.init.xavier_uniform_(self.net[6].weight)
        for weight in self.parameters():
            weight.data.add_(0.1 * torch.randn_like(weight))

    def on_train_epoch_end(self):
        total = torch.zeros((), dtype=torch.float64)
        for weight in self.parameters():
            total += weight.detach().square().sum()
        self.log("size", self.net[6].weight.norm())
        self.notes += [total.item(), *self.net[4].bias.tolist(), torch.rand(()).item()]


@project
class CallsOutsideSteps(Base):
    def __init__(self):
        super().__init__()
        self.shift, self.norm = nn.Parameter(torch.randn(4)), nn.BatchNorm1d(2).eval()

    def forward(self, x):
        return self.norm(self.net(x + self.shift))

    def on_train_epoch_end(self):
        noise = torch.randn(3, 4, dtype=torch.float64)
        self.notes += self.net(noise * self.shift).flatten().tolist()
        self.norm.train()
        with torch.no_grad():
            self.notes += self(noise).flatten().tolist()
        self.norm.eval()

    def after_fit(self, strategy):
        """Another Trainer goes on with the weights as the first has left them."""
        self.notes += self(torch.ones(1, 4, dtype=torch.float64)).flatten().tolist()
        trainer = make_trainer(strategy, stock=strategy is None)
        self.notes.append(trainer.predict(self, DataLoader(torch.eye(4), 3)))


class Errors(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        module.notes.append(batch[1].std().item())

    def on_predict_batch_end(self, trainer, module, outputs, *args):
        module.notes.append((outputs - args[0][:, :2]).abs().max().item())


@project
class HooksReadBatches(CallsOutsideSteps):
    def configure_callbacks(self):
        return Errors()

    def on_train_epoch_end(self):
        pass


@project
class StaysNearItsStart(Base):
    start = 0.0

    def on_train_start(self):
        self.start = self.net[0].weight.detach().clone()

    def training_step(self, batch, index):
        return (
            super().training_step(batch, index) + (self.net[0].weight - self.start).square().sum()
        )


@refused("every rank must make that call")
class CallsOnOneRank(Base):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self(torch.ones(1, 4, dtype=torch.float64))


# Steps that were written for DDP


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(get_world_size())], x)
        return tuple(parts)

    @staticmethod
    def backward(ctx, *grads):
        dist.all_reduce(grads := torch.stack(grads))
        return grads[dist.get_rank()]


@project
class WrittenForDdp(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(2))
        self.seen = []

    def setup(self, stage):
        self.ranks = self.trainer.world_size

    def on_train_epoch_end(self):
        count = torch.tensor(len(self.all_gather(torch.cat(self.seen)).view(-1, 2)))
        if dist.is_initialized():
            dist.all_reduce(count)
            dist.barrier()
        self.log("count", count / self.ranks, sync_dist=True, reduce_fx="sum")

    def training_step(self, batch, index):
        a, b = self(batch[0]), self(batch[0].sin())
        labels, mean = torch.arange(len(a)) + self.global_rank * len(a), a.detach().mean(0)
        keys, others, targets = self.all_gather(b, sync_grads=True).view(-1, 2), a, batch[1]
        if dist.is_initialized():
            others = torch.cat(Gather.apply(a))
            dist.all_reduce(mean)
            mean /= get_world_size()
            parts = [torch.zeros_like(targets) for _ in range(self.trainer.world_size)]
            dist.all_gather(parts, targets)
            targets = torch.cat(parts)
        self.centre.lerp_(mean / self.ranks, 0.5)
        self.seen.append(a.detach())
        loss = F.cross_entropy((a - self.centre) @ torch.cat([keys, others]).T, labels)
        return (loss + F.mse_loss(others, targets)) * self.trainer.world_size


# Batches


@project
class LazyLayers(Base):
    def __init__(self):
        super().__init__()
        inner = [nn.Sequential(nn.LazyLinear(5), nn.Tanh()) for _ in range(3)]
        self.net = nn.Sequential(nn.LazyLinear(6), *inner, nn.Linear(5, 2))


@project
class Graphs(Base):
    def data(self):
        def collate(graphs):
            owner = torch.cat([torch.full((len(x),), i) for i, (x, _) in enumerate(graphs)])
            nodes, y = zip(*graphs, strict=True)
            return SimpleNamespace(nodes=torch.cat(nodes), owner=owner, y=torch.stack(y))

        draw = {"dtype": torch.float64}
        graphs = [(torch.randn(2 + i % 5, 4, **draw), torch.randn(2, **draw)) for i in range(19)]
        return DataLoader(graphs, 8, True, collate_fn=collate)

    def training_step(self, batch, index):
        pooled = torch.zeros_like(batch.y).index_add(0, batch.owner, self(batch.nodes))
        return F.mse_loss(pooled, batch.y)


class Counted(list):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return super().__getitem__(index)


@project
class Padded(Base):
    """Its loss counts the padding, so a replica must pad as far as the whole batch does."""

    def data(self):
        self.samples = Counted(torch.randn(1 + i * 7 % 11, 4) for i in range(21))
        return DataLoader(self.samples, 4, collate_fn=self.collate)

    def collate(self, rows):
        left = pad_sequence(rows, True, 0.5, "left")
        return {"x": pad_sequence(rows, True, -1.0), "y": left[..., :2], "names": ["a"] * len(rows)}

    def training_step(self, batch, index):
        return F.mse_loss(self(batch["x"]), batch["y"]) * len(batch["names"])

    def on_train_epoch_start(self):
        self.samples.loads = 0


@project
class PaddedAndSorted(Padded):
    def collate(self, rows):
        return super().collate(sorted(rows, key=len)) | {"rank": torch.arange(len(rows))}


@project
class PaddedAndTruncated(Padded):
    """Only a late sample is so long that the others lose their beginnings."""

    def data(self):
        loader = super().data()
        self.samples[17] = torch.randn(15, 4)
        return loader

    def collate(self, rows):
        x = pad_sequence(rows, True)[:, -12:]
        return {"x": x, "y": x[..., :2], "names": ["a"] * len(rows)}


@project
class PaddedAndFiltered(Padded):
    """It drops a late sample, which the trial on the first batches cannot know."""

    def collate(self, rows):
        return super().collate(
            [row for row in rows if row is not list.__getitem__(self.samples, 17)]
        )


@project
class StreamThatGoesOn(Base):
    """Each epoch takes the next batches of one endless stream. Its step takes no index."""

    def data(self):
        class Epoch:
            stream = (torch.randn(8, 6).split([4, 2], 1) for _ in itertools.count())

            def __iter__(self):
                return itertools.islice(self.stream, 3)

        return Epoch()

    def training_step(self, batch):
        return super().training_step(batch, None)


@project
class SamplerWithState(Base):
    def data(self):
        class Sampler(list):
            def __iter__(self):
                generator.shuffle(self)
                return super().__iter__()

        generator = random.Random(0)
        return points(sampler=Sampler(range(19)))


@project
class EqualLoaders(Base):
    def data(self):
        return {"real": points(), "made": points(shuffle=True)}

    def training_step(self, batch, index):
        parts = batch.values() if isinstance(batch, dict) else batch
        x, y = map(torch.cat, zip(*parts, strict=True))
        return F.mse_loss(self(x), y) + sum(F.l1_loss(self(x), y) for x, y in parts)


@project
class UnequalLoaders(EqualLoaders):
    def data(self):
        return CombinedLoader([points(11, 4), points(27, 12, shuffle=True)], "max_size_cycle")


@project
class TensorOutsideTheModule(Base):
    def __init__(self):
        super().__init__()
        self.gain = torch.ones(2, dtype=torch.float64, requires_grad=True)

    def forward(self, x):
        return self.net(x) * self.gain

    def configure_optimizers(self):
        return torch.optim.Adam([*self.parameters(), self.gain], 0.01)


@project
class ChangesItsBatch(Base):
    def training_step(self, batch, index):
        batch[0].mul_(2)
        batch[1] = batch[1].tanh()
        batch.append(self(batch[0]))
        return F.mse_loss(*batch[1:])

    def on_train_batch_end(self, outputs, batch, index):
        self.notes.append([each.detach() for each in batch])


@refused("trainer.save_checkpoint")
class PicklesItself(Base):
    def on_train_epoch_end(self):
        self.notes.append(pickle.loads(pickle.dumps(self)).net[0].weight.detach())


@refused("trainer.save_checkpoint")
class PicklesItsStateDict(Base):
    def on_train_epoch_end(self):
        pickle.dumps(self.state_dict())


def old_gan():
    """For `shoal train`: the GAN as a module of `pytorch_lightning`."""

    class OldGan(Regression, old.LightningModule):
        judge, training_step = Gan.judge, Gan.training_step
        configure_optimizers = Gan.configure_optimizers

    (module := OldGan()).critic, module.automatic_optimization = mlp(2, 5, 5, 1), False
    return module


class OldData(old.LightningDataModule):
    def train_dataloader(self):
        values = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(*values.split([4, 2], 1)), 8, shuffle=True)


def _fit(module, strategy, epochs=2, path=None):
    if strategy and isinstance(module, UsesItsStatistics):
        strategy = strategy | {"chunks": 1}
    package = old if isinstance(module, old.LightningModule) else L
    with mock.patch.object(L, "Trainer", package.Trainer):
        trainer = make_trainer(strategy, stock=strategy is None, max_epochs=epochs)
    trainer.fit(module, module.data(), ckpt_path=path)
    return trainer


def run(name, strategy=None):
    """What the project leaves. Without a `strategy`, none of Shoal is involved."""
    with mock.patch.dict(os.environ), warnings.catch_warnings(record=True, action="always") as said:
        L.seed_everything(1, verbose=False)
        try:
            trainer = _fit(module := PROJECTS[name](), strategy)
        except ShoalError as error:
            if name not in REFUSED:
                raise
            return {"refusal": str(error)}
        logged = dict(trainer.callback_metrics)
        getattr(module, "after_fit", bool)(strategy)
    return {
        "weights": held_weights(module.trainer),
        "notes": [module.notes, logged, trainer.global_step],
        "loads": getattr(getattr(module, "samples", None), "loads", None),
        "warnings": [str(each.message) for each in said if each.category is ShoalWarning],
    }


def resume(name, strategy=None):
    """The weights after an epoch, a checkpoint of Lightning's, and another epoch."""
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as folder:
        L.seed_everything(1, verbose=False)
        trainer = _fit(PROJECTS[name]().double(), strategy, epochs=1)
        trainer.save_checkpoint(path := trainer.strategy.broadcast(f"{folder}/last.ckpt"))
        trainer = _fit(PROJECTS[name]().double(), strategy, path=path)
        trainer.strategy.barrier()
    return {"weights": held_weights(trainer)}


def run_all(jobs):
    with even_balance():
        return [globals()[function](*arguments) for function, *arguments in jobs]
