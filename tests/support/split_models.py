"""Transformers for tensor and context parallelism, each in an ordinary LightningModule."""

import math

import lightning as L
import llamas
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shoal.models import TransformerLM

VOCAB, WIDTH, HEADS = 37, 16, 4  # so that no number of ranks divides the vocabulary


def token_batches(sizes=((5, 11), (4, 9), (3, 13))):
    """No number of ranks divides every length."""
    generator = torch.Generator().manual_seed(0)
    for samples, length in sizes:
        tokens = torch.randint(VOCAB, (samples, length + 1), generator=generator)
        counts = torch.arange(length) < length - 2 * torch.arange(samples)[:, None]
        yield tokens[:, :-1], torch.where(counts, tokens[:, 1:], -100)


class Tokens(L.LightningModule):
    batches = staticmethod(token_batches)

    def __init__(self, model):
        super().__init__()
        self.model = model

    def loss_of(self, batch):
        return F.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())

    def training_step(self, batch):
        return self.loss_of(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss_of(batch), batch_size=1)

    def configure_optimizers(self):
        """A large epsilon keeps Adam sensitive to the gradient's scale."""
        trained = [p for p in self.parameters() if p.requires_grad]
        return torch.optim.AdamW(trained, lr=0.03, eps=1e-2, weight_decay=0.1)


class SelfAttention(nn.Module):
    """It counts its heads in attributes, and takes the width from its input."""

    def __init__(self, dropout=0.0, is_manual=False):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.n_head, self.n_embd, self.is_manual = HEADS, WIDTH, is_manual
        self.share = lambda: dropout  # where no search of the attributes finds it
        self.register_buffer("bias", torch.ones(32, 32).tril().view(1, 1, 32, 32))

    def forward(self, x):
        B, T, C = x.size()
        parts = self.c_attn(x).split(self.n_embd, dim=2)
        q, k, v = (each.view(B, T, self.n_head, C // self.n_head).transpose(1, 2) for each in parts)
        if self.is_manual:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            y = scores.masked_fill(self.bias[:, :, :T, :T] == 0, -math.inf).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, None, self.share() * self.training, True)
        return self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C))


class Block(nn.Module):
    def __init__(self, dropout=0.0, is_manual=False):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn, self.drop = SelfAttention(dropout, is_manual), nn.Dropout(dropout)
        self.c_fc, self.c_proj = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def activate(self, x):
        return self.drop(F.gelu(x))

    def forward(self, x):
        x = x + self.drop(self.attn(self.ln_1(x)))
        return x + self.c_proj(self.activate(self.c_fc(self.ln_2(x))))


class GPT(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH, padding_idx=3), nn.Embedding(32, WIDTH)
        self.h, self.ln_f = nn.ModuleList(blocks), nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx):
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1), device=idx.device))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


class _DropsSmallGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        """It is linear for a trial's gradients, and not for those of `Tokens`."""
        return torch.where(grad.abs() < 1e-5, 0, grad)


class OwnBackward(Block):
    def activate(self, x):
        return _DropsSmallGradients.apply(x)


class _Clips(_DropsSmallGradients):
    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-3, 1e-3)


class ClipsGradient(Block):
    """Before a block that forces a tensor, its gradient would come in two terms."""

    def activate(self, x):
        return _Clips.apply(x)


class HooksGradient(Block):
    def activate(self, x):
        if x.requires_grad:
            x.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        return x.tanh()


class WritesThroughView(Block):
    def activate(self, x):
        x = x.tanh() + 0
        x[:, 0, 5].mul_(2)
        return x


class KeepsStatistics(Block):
    """It is opened, and its pair then goes through the glue."""

    calls = 0

    def activate(self, x):
        self.calls += 1
        self.size = x.detach().abs().mean()
        return F.gelu(x)


class Prints(Block):
    def activate(self, x):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
            repr(x[:, 0, :3])
        return F.gelu(x)


class WritesThroughNumpy(Block):
    def activate(self, x):
        (x := x + 0).detach().numpy()[:, 0] = 0
        return F.gelu(x)


class Convolves(Block):
    """It mixes the tokens with a convolution and a running sum."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=2)

    def forward(self, x):
        mixed = self.conv(x.transpose(1, 2))[..., :-2].transpose(1, 2)
        return super().forward(x + mixed.cumsum(1) / 8)


class Checkpoints(Block):
    def forward(self, x):
        x = x + checkpoint(self.attn, self.ln_1(x), use_reentrant=False)
        return x + checkpoint(lambda y: self.c_proj(self.c_fc(y).relu()), x, use_reentrant=True)


class Shifted(Tokens):
    """It slices the logits, smooths the labels, and adds a penalty on a split weight."""

    def loss_of(self, batch):
        logits, labels = self.model(batch[0])[:, :-1], batch[1][:, 1:]
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        return loss + 0.01 * self.model.attention0.qkv.weight.square().sum()


class ViT(nn.Module):
    """torch's own layers, a class token, and 10 tokens in all."""

    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, WIDTH, 2, 2), nn.Parameter(torch.randn(WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, images):
        x = self.patches(images).flatten(2).mT
        return self.head(self.encoder(torch.cat([self.token.expand(len(x), 1, -1), x], 1))[:, 0])


class Images(Tokens):
    @staticmethod
    def batches():
        generator = torch.Generator().manual_seed(0)
        for samples in (5, 4, 1):
            images = torch.randn(samples, 3, 6, 6, generator=generator, dtype=torch.float64)
            yield images, torch.randint(5, (samples,), generator=generator)

    def loss_of(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


class Contrastive(Images):
    def loss_of(self, batch):
        first, second = self.model(batch[0]), self.model(batch[0].flip(-1))
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))


class Pretrained(Tokens):
    def __init__(self, kind="llama", form="plain", has_lora=False, **sizes):
        super().__init__(llamas.build(kind, **sizes))
        self.form = form
        if has_lora:
            import peft

            settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
            peft.inject_adapter_in_model(settings, self.model)

    def batches(self):
        return [llamas.batch(self.form, 5 - i, 11 + i, seed=i) for i in range(3)]

    def loss_of(self, batch):
        return self.model(**batch).loss


def _own(**options):
    return TransformerLM(VOCAB, 16, layers=2, dim=WIDTH, heads=HEADS, **options)


MODULES = {
    "shoal": lambda: Tokens(_own()),
    "nanogpt": lambda: Tokens(GPT(Block(), Block(is_manual=True))),
    "llama": lambda: Pretrained(),
    "lora": lambda: Pretrained(has_lora=True),
    "shifted": lambda: Shifted(_own(tie_embeddings=True, norm="post", positions="sinusoidal")),
    "packed": lambda: Pretrained(form="packed", num_key_value_heads=2),
    "padded": lambda: Pretrained("qwen3", "right", num_key_value_heads=4),
    "left_padded": lambda: Pretrained("gpt2", "left"),
    "window": lambda: Pretrained("mistral", num_attention_heads=6, hidden_size=48),
    "experts": lambda: Pretrained("mixtral", output_router_logits=True),
    "routed": lambda: Pretrained("mixtral"),
    "vit": lambda: Images(ViT()),
    "contrastive": lambda: Contrastive(ViT()),
    "own_backward": lambda: Tokens(GPT(OwnBackward(), Block())),
    "gradients": lambda: Tokens(GPT(ClipsGradient(), HooksGradient())),
    "unusual": lambda: Tokens(GPT(WritesThroughView(), Convolves(), Checkpoints())),
    "side_effects": lambda: Tokens(GPT(KeepsStatistics(), Prints())),
    "dropout": lambda: Tokens(GPT(Block(0.3), Block(0.3))),
}


def build(name):
    torch.manual_seed(0)
    module = MODULES[name]()
    if name in ("experts", "routed"):
        module.model.set_experts_implementation("eager")
    return module
