"""The layers, losses, loaders and callbacks that `drawn_jobs` combines, as users write them."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, default_collate

DIM, CLASSES, VOCAB = 6, 3, 9


class Stateful(nn.Linear):
    """Uses its state, and then calls `update` with itself and its input."""

    def __init__(self, update, shape=(DIM,)):
        super().__init__(DIM, DIM)
        self.update = update
        self.register_buffer("state", torch.zeros(shape))

    def forward(self, x):
        y = super().forward(x - 0.1 * self.state.clone()).tanh()
        if self.training:
            with torch.no_grad():
                self.update(self, x)
        return y


def _reassign(self, x):
    self.state = 0.7 * self.state + 0.3 * x.square().mean(0)


def _count_codes(self, x):
    self.state.mul_(0.9).add_(F.one_hot(x.argmax(1), DIM).sum(0), alpha=0.1)


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.4)
        return super().forward(x)


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.25, 0.25)
        return super().forward(x)


class InstanceNorm(nn.InstanceNorm1d):
    def forward(self, x):
        return super().forward(x.view(-1, 2, DIM // 2)).flatten(1)


class Reentrant(nn.Linear):
    def forward(self, x):
        return (
            checkpoint(super().forward, x, use_reentrant=True)
            if x.requires_grad
            else super().forward(x)
        )


class Unused(nn.Linear):
    def __init__(self):
        super().__init__(DIM, DIM)
        self.spare = nn.Parameter(torch.ones(2))


class Routed(nn.Linear):
    """Some micro-batches and some ranks never use `rare`."""

    def __init__(self):
        super().__init__(DIM, DIM)
        self.rare = nn.Parameter(torch.ones(DIM))

    def forward(self, x):
        chosen, y = x[:, :1] > 0.2, super().forward(x)
        return y + chosen * self.rare if chosen.any() else y


LAYERS = {
    "linear": lambda: nn.Linear(DIM, DIM),
    "moving_average": lambda: Stateful(lambda self, x: self.state.lerp_(x.mean(0), 0.3)),
    "reassigned_buffer": lambda: Stateful(_reassign),
    "running_maximum": lambda: Stateful(lambda s, x: s.state.copy_(s.state.maximum(x.max())), ()),
    "step_counter": lambda: Stateful(lambda self, x: self.state.add_(1), ()),
    "code_counts": lambda: Stateful(_count_codes),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(DIM, DIM)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(DIM, DIM)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(DIM, DIM)),
    "max_norm": lambda: MaxNorm(DIM, DIM),
    "clamped_weight": lambda: Clamped(DIM, DIM),
    "instance_norm": lambda: InstanceNorm(2, affine=True, track_running_stats=True),
    "reentrant": lambda: Reentrant(DIM, DIM),
    "unused": Unused,
    "routed": Routed,
    "batch_norm": lambda: nn.BatchNorm1d(DIM),
    "running_median": lambda: Stateful(lambda s, x: s.state.lerp_(x.median(0).values, 0.3)),
}


class Pooled(nn.Embedding):
    """Averages over the padding too, so that it matters how far a batch is padded."""

    def forward(self, tokens):
        return super().forward(tokens).mean(1)


EMBEDDINGS = {
    "dense": lambda: Pooled(VOCAB, DIM),
    "sparse": lambda: Pooled(VOCAB, DIM, sparse=True),
    "renormed": lambda: Pooled(VOCAB, DIM, max_norm=1.0),
}


def _each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def _weights(out):
    return out.new_tensor([1.0, 5.0, 0.3])


def _over_the_length(out, y):
    samples = len(y)
    return _each(out, y).sum() / samples


LOSSES = {
    "mean": F.cross_entropy,
    "class_weights": lambda out, y: nn.CrossEntropyLoss(_weights(out), label_smoothing=0.1)(out, y),
    "ignored": lambda out, y: F.nll_loss(out.log_softmax(1), y, ignore_index=1),
    "binary": lambda out, y: nn.BCEWithLogitsLoss(pos_weight=_weights(out))(
        out, F.one_hot(y, CLASSES).double()
    ),
    "huber": lambda out, y: F.huber_loss(out[:, 0], y.double()),
    "masked": lambda out, y: (_each(out, y) * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "half_sum": lambda out, y: _each(out, y).sum() / 2,
    "scaled_sum": lambda out, y: 0.25 * _each(out.view(out.shape[0], -1), y).sum(),
    "over_the_length": _over_the_length,
    "contrastive": lambda out, y: F.cross_entropy(out @ out.T, torch.arange(len(out))),
    "two_counts": lambda out, y: F.cross_entropy(out, y, _weights(out)) + out.square().mean(),
    "root": lambda out, y: F.mse_loss(out[:, 0], y.double()).sqrt(),
}


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, VOCAB, (count, 5), generator=generator)
    return [{"tokens": row, "y": i * i // 2 % CLASSES} for i, row in enumerate(tokens)]


def _padded(items, batch_first=True):
    rows = [item["tokens"][: int(item["tokens"][0]) % 5 + 1] for item in items]
    key = "tokens" if batch_first else "time_first"
    return {key: rnn.pad_sequence(rows, batch_first), "y": default_collate(items)["y"]}


def _mixed(items):
    batch = default_collate(items)
    return batch | {"tokens": batch["tokens"].maximum(batch["tokens"].roll(1, 0))}


def _with_table(items):
    return default_collate(items) | {"table": torch.arange(VOCAB).flip(0)}


def _listed(items):
    return {"rows": [item["tokens"] for item in items], "y": default_collate(items)["y"]}


class InBatches(list):
    def __getitems__(self, indices):
        return [self[i] | {"tokens": self[i]["tokens"] // 2 + len(indices) % 3} for i in indices]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def tokens_of(batch):
    if "rows" in batch:
        return torch.stack(list(batch["rows"]))
    if "time_first" in batch:
        return batch["time_first"].T
    if "text" in batch:
        return torch.tensor([[int(digit) for digit in text] for text in batch["text"]])
    return batch["table"][batch["tokens"]] if "table" in batch else batch["tokens"]


def _as_text(item):
    return {"text": "".join(map(str, item["tokens"].tolist())), "y": item["y"]}


LOADERS = {
    "default": DataLoader,
    "padding": lambda items, size: DataLoader(items, size, collate_fn=_padded),
    "time_first": lambda items, size: DataLoader(
        items, size, collate_fn=lambda b: _padded(b, False)
    ),
    "mixing": lambda items, size: DataLoader(items, size, collate_fn=_mixed),
    "shared_table": lambda items, size: DataLoader(items, size, collate_fn=_with_table),
    "list_of_tensors": lambda items, size: DataLoader(items, size, collate_fn=_listed),
    "texts": lambda items, size: DataLoader(list(map(_as_text, items)), size),
    "getitems": lambda items, size: DataLoader(InBatches(items), size),
    "stream": lambda items, size: DataLoader(Stream(items), size),
    "time_first_stream": lambda items, size: DataLoader(
        Stream(items), size, collate_fn=lambda b: _padded(b, False)
    ),
    "made_before": lambda items, size: DataLoader(list(DataLoader(items, size)), None),
}


class ClipsInHook(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        dense = [p for p in module.parameters() if p.grad is None or not p.grad.is_sparse]
        nn.utils.clip_grad_norm_(dense, 0.1)


class ClampsAfterBackward(L.Callback):
    def on_after_backward(self, trainer, module):
        for p in module.layers[1:].parameters():
            if p.grad is not None:
                p.grad.clamp_(-0.02, 0.02)


class Shrinks(L.Callback):
    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        for p in module.parameters():
            p.mul_(1 - 0.1 / p.numel())


class LogsWeights(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("size", sum(p.abs().sum() for p in module.parameters()).item())


CALLBACKS = {
    "none": L.Callback,
    "ema": lambda: EMAWeightAveraging(decay=0.7),
    "swa": lambda: StochasticWeightAveraging(0.02, swa_epoch_start=1, annealing_epochs=1),
    "clips_in_hook": ClipsInHook,
    "clamps_after_backward": ClampsAfterBackward,
    "shrinks": Shrinks,
    "logs_weights": LogsWeights,
}


class TwoLooks(torch.optim.SGD):
    """Calls its closure twice, as sharpness-aware optimizers do."""

    def step(self, closure):
        super().step(closure)
        return super().step(closure)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.5),
    "adamw": lambda p: torch.optim.AdamW(p, 0.02, eps=1e-2),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.05, eps=1e-2),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.02, eps=(1e-3, 1e-3)),
    "two_looks": lambda p: TwoLooks(p, 0.05),
}
