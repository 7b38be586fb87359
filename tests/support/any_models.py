"""Models with a `forward` of their own, each inside an ordinary LightningModule."""

import random

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCAB, WIDTH = 11, 8
SIZES = (7, 7, 5, 2)  # of the batches


def token_batches(seed):
    generator = torch.Generator().manual_seed(seed)
    for samples in SIZES:
        tokens = torch.randint(1, VOCAB, (samples, 7), generator=generator)
        kept = torch.randint(7, (samples, 1), generator=generator)
        kept[: samples // 2], kept[-1] = 0, 6  # whole micro-batches without a target
        yield tokens[:, :-1], torch.where(torch.arange(6) < kept, tokens[:, 1:], -100)


def vector_batches(seed, shape=(WIDTH,), labels=()):
    generator = torch.Generator().manual_seed(seed)
    for samples in SIZES:
        x = torch.randn(samples, *shape, generator=generator, dtype=torch.float64)
        yield x, torch.randint(3, (samples, *labels), generator=generator)


class Ordinary(L.LightningModule):
    """Its subclasses write `loss_of(batch)`, and say what `batches` they take."""

    batches = staticmethod(vector_batches)

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss_of(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss_of(batch))

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=0.03, eps=1e-2)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    """As nanoGPT: a dict of modules, a tied head, and the loss in `forward`."""

    def __init__(self, vocab_size=VOCAB, dropout=0.0, layers=6):
        super().__init__()
        parts = {"wte": nn.Embedding(vocab_size, WIDTH), "wpe": nn.Embedding(64, WIDTH)}
        parts |= {
            "drop": nn.Dropout(dropout),
            "h": nn.ModuleList(Block(dropout) for _ in range(layers)),
        }
        self.transformer = nn.ModuleDict(parts | {"ln_f": nn.LayerNorm(WIDTH)})
        self.lm_head = nn.Linear(WIDTH, vocab_size, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        parts, positions = self.transformer, torch.arange(idx.size(1), device=idx.device)
        x = parts.drop(parts.wte(idx) + parts.wpe(positions))
        for block in parts.h:
            x = block(x)
        x = parts.ln_f(x)
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.reshape(-1))


class NanoGPT(Ordinary):
    batches = staticmethod(token_batches)

    def __init__(self, dropout=0.0, vocab_size=VOCAB):
        super().__init__()
        self.model = GPT(vocab_size, dropout)

    def loss_of(self, batch):
        return self.model(*batch)[1]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return F.relu(out, inplace=True)


class ResNet(Ordinary):
    batches = staticmethod(lambda seed: vector_batches(seed, (3, 6, 6)))

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.relu = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True)
        self.layer1, self.layer2 = (nn.Sequential(*(Residual() for _ in range(3))) for _ in "ab")
        self.fc = nn.Linear(4, 3)
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.25]), label_smoothing=0.1)

    def loss_of(self, batch):
        x = self.layer2(self.layer1(self.relu(self.bn1(self.conv1(batch[0])))))
        return self.criterion(self.fc(torch.flatten(F.adaptive_avg_pool2d(x, 1), 1)), batch[1])


class UNet(Ordinary):
    batches = staticmethod(lambda seed: vector_batches(seed, (3, 8, 8), (8, 8)))

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(n, 4, 3, padding=1) for n in (3, 4, 4))
        self.middle = nn.Conv2d(4, 4, 1)
        self.up = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(3))
        self.out = nn.Conv2d(4, 3, 1)

    def loss_of(self, batch):
        (x, labels), skips = batch, []
        for down in self.down:
            skips.append(x := down(x).tanh())
            x = F.max_pool2d(x, 2)
        x = self.middle(x)
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)).tanh()
        return F.cross_entropy(self.out(x), labels, ignore_index=2)


class T5(Ordinary):
    batches = staticmethod(token_batches)

    def __init__(self, dropout=0.0):
        super().__init__()
        import transformers

        sizes = {"vocab_size": VOCAB, "d_model": WIDTH, "d_kv": 4, "d_ff": 16, "num_heads": 2}
        config = transformers.T5Config(
            **sizes, num_layers=3, dropout_rate=dropout, decoder_start_token_id=0
        )
        self.model = transformers.T5ForConditionalGeneration(config)

    def loss_of(self, batch):
        return self.model(batch[0], attention_mask=batch[0] != 3, labels=batch[1]).loss


class Experts(nn.Module):
    """Sends each token to one expert, and keeps its balancing loss as an attribute."""

    aux = None

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        weight, chosen = gates.max(-1)
        shares = F.one_hot(chosen, 3).flatten(0, 1).double().mean(0)
        self.aux = 3 * (gates.flatten(0, 1).mean(0) * shares).sum()
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            out[chosen == i] = expert(x[chosen == i]).tanh()
        return x + weight[..., None] * out


class MoE(Ordinary):
    batches = staticmethod(token_batches)

    def __init__(self, aux_weight=0.5):
        super().__init__()
        self.embed, self.aux_weight = nn.Embedding(VOCAB, WIDTH), aux_weight
        self.layers = nn.ModuleList(Experts() for _ in range(7))
        self.head = nn.Linear(WIDTH, VOCAB)

    def loss_of(self, batch):
        x = self.embed(batch[0])
        for layer in self.layers:
            x = layer(x)
        loss = F.cross_entropy(self.head(x).flatten(0, 1), batch[1].flatten())
        return loss + self.aux_weight * sum(layer.aux for layer in self.layers)


class Stack(Ordinary):
    """Eight linear layers, for subclasses to join in awkward ways."""

    def __init__(self, layer=nn.Linear):
        super().__init__()
        self.blocks = nn.ModuleList(layer(WIDTH, WIDTH) for _ in range(8))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x

    def loss_of(self, batch):
        return F.cross_entropy(self(batch[0])[:, :3], batch[1])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class BusyGlue(Stack):
    """Weights, sums in place, a function with its own gradient, and a head, all outside blocks."""

    def __init__(self):
        super().__init__()
        self.token, self.gain = nn.Parameter(torch.randn(1, WIDTH)), nn.Parameter(torch.ones(8))
        self.register_buffer("shift", torch.linspace(0, 1, WIDTH))

    def forward(self, x):
        x *= 0.5
        x, total = x + self.token.expand(len(x), -1) + self.shift, torch.zeros(len(x), WIDTH)
        for i, block in enumerate(self.blocks):
            x = Reverse.apply(x + self.gain[i] * block(x).tanh())
            total[:, : 1 + i] += x[:, : 1 + i]
        return F.linear(x + total, self.blocks[0].weight) / self.blocks[1].weight.shape[0]


class Branching(Stack):
    """Its glue goes by values, so shapes and paths differ between micro-batches."""

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            if (chosen := x[:, 0] > 0).any():
                x = x.index_put((chosen,), x[chosen].tanh())
        return x


class Collects(nn.Linear):
    def forward(self, x, shared, found):
        x = super().forward(x + shared.get("last", 0)).tanh()
        shared["last"] = x.sin()
        found.append(x.square())
        return {"hidden": x, "given": shared}


class SideDoors(Stack):
    """Tensors leave its blocks through a dict, a list and a forward hook."""

    def __init__(self):
        super().__init__(Collects)
        self.seen = []
        self.blocks[1].register_forward_hook(self.note)

    def note(self, module, args, output):
        self.seen.append(output["hidden"] * 2)

    def forward(self, x):
        self.seen.clear()
        shared, found = {}, []
        for block in self.blocks:
            x = block(x, shared, found=found)["hidden"]
        return x + sum(found) + self.seen[0]


class Random(Stack):
    """Mixup, noise and LayerDrop in the glue, from three generators."""

    def loss_of(self, batch):
        (x, labels), share = batch, np.random.beta(1, 1)
        order = torch.randperm(len(x))
        x = share * x + (1 - share) * x[order]
        noise = 0
        for block in self.blocks:
            if random.random() < 0.7 or not self.global_step:  # the first step is traced
                x = F.dropout(block(x), 0.2) + (noise := 0.1 * torch.randn(x.shape))
        x = (x - noise)[:, :3]
        return share * F.cross_entropy(x, labels) + (1 - share) * F.cross_entropy(x, labels[order])


class OwnCheckpoints(Stack):
    def __init__(self, recomputes=True):
        super().__init__(lambda *size: nn.Sequential(nn.Linear(*size), nn.Dropout(0.3), nn.Tanh()))
        self.recomputes = recomputes

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return x


class Siamese(Stack):
    def loss_of(self, batch):
        return F.mse_loss(self(batch[0]), self(batch[0].flip(1)), reduction="sum")


class Reporting(Stack):
    """Logs, metrics, lists and outputs, in the ways that Lightning's users write them."""

    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection(
            {
                "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
                "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
                "recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro"),
            }
        )
        self.collected, self.example_input_array = [], torch.zeros(1, WIDTH).double()

    def training_step(self, batch, batch_idx):
        x, labels = batch
        early = self.blocks[0](x)
        self.log("early", early.abs().mean(), on_epoch=True)
        logits = self(early)[:, :3]
        each, counts = F.cross_entropy(logits, labels, reduction="none"), labels != 0
        loss = (each * counts).sum() / counts.sum().clamp(min=1)
        self.log("accuracy", self.accuracy(logits, labels), prog_bar=True)
        self.log_dict({"loss": loss.item(), "perplexity": loss.exp(), "worst": each.max()})
        self.log("counted", counts.sum().float(), on_epoch=True, reduce_fx="sum")
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return {"loss": loss, "logits": logits, "samples": len(x)}

    def validation_step(self, batch, batch_idx):
        logits = self(self.blocks[0](batch[0]))[:, :3]
        self.scores.update(logits.softmax(1), batch[1])
        self.log_dict(self.scores)
        self.log("val_loss", F.cross_entropy(logits, batch[1]), sync_dist=True)
        self.collected.append({"right": (logits.argmax(1) == batch[1]).sum(), "labels": batch[1]})

    def on_validation_epoch_end(self):
        labels = torch.cat([each["labels"] for each in self.collected])
        self.log("right", sum(each["right"] for each in self.collected) / len(labels))
        self.collected.clear()

    def test_step(self, batch, batch_idx):
        self.log("rmse", F.mse_loss(self(batch[0]), batch[0]).sqrt())

    def predict_step(self, batch, batch_idx):
        early = self.blocks[1](self.blocks[0](batch[0]))  # the later stages have nothing to do
        return {"features": early, "classes": early.argmax(1).tolist()}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}
        ]


class Plateau(Reporting):
    """Halves its rate after every validation but the first."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)
        halving = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)
        return {"optimizer": optimizer, "lr_scheduler": halving, "monitor": "val_loss"}


def points():
    x = torch.randn(60, WIDTH)
    data = torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))
    return tuple(torch.utils.data.random_split(data, [24, 36]))


def in_eval_mode():
    return GPT().eval()


LEAKED = []


class Leaks(nn.Linear):
    def forward(self, x):
        LEAKED.append((x := super().forward(x)).square().mean())
        return x


class ThroughAGlobal(Stack):
    def __init__(self):
        super().__init__(Leaks)

    def loss_of(self, batch):
        LEAKED.clear()
        return super().loss_of(batch) + sum(LEAKED)


class GradientPenalty(Stack):
    def loss_of(self, batch):
        x = batch[0].clone().requires_grad_()
        [slope] = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return slope.square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch[0]).mean())


class OneBlock(Ordinary):
    def __init__(self):
        super().__init__()
        self.only = nn.Linear(WIDTH, 3)

    def loss_of(self, batch):
        return F.cross_entropy(self.only(batch[0]), batch[1])


MODULES = {
    "nanogpt": NanoGPT,
    "resnet": ResNet,
    "unet": UNet,
    "t5": T5,
    "moe": MoE,
    "moe_without_aux": lambda: MoE(0.0),
    "nanogpt_dropout": lambda: NanoGPT(0.2),
    "t5_dropout": lambda: T5(0.2),
    "busy_glue": BusyGlue,
    "branching": Branching,
    "side_doors": SideDoors,
    "random": Random,
    "own_checkpoints": OwnCheckpoints,
    "no_checkpoints": lambda: OwnCheckpoints(False),
    "siamese": Siamese,
    "reporting": Reporting,
    "through_a_global": ThroughAGlobal,
    "gradient_penalty": GradientPenalty,
    "one_block": OneBlock,
}
