"""Tiny language models of transformers', under an ordinary step, and what their steps cost."""

import copy
from collections import Counter

import cases
import lightning as L
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from shoal.strategies.profiling.memory_tracker import MemoryTracker

SIZES = {"vocab_size": 160, "hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 1 << 14}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "use_cache": False, "initializer_range": 0.2}
KINDS = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 5},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": {"num_local_experts": 4, "sliding_window": None},
}


def build(kind="llama", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | sizes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def batch(form="plain", samples=4, length=12, seed=0, longest=7):
    """Every position has a label, so that what padding attends to counts too."""
    draws = torch.Generator().manual_seed(seed)
    tokens = torch.randint(SIZES["vocab_size"], (samples, length), generator=draws)
    found = {"input_ids": tokens, "labels": tokens}
    if form == "packed":
        lengths = torch.randint(1, longest + 1, (samples, length), generator=draws)
        rows = [torch.cat([torch.arange(n) for n in row[:length]])[:length] for row in lengths]
        return found | {"position_ids": torch.stack(rows)}
    mask = torch.arange(length) < length - 2 * torch.arange(samples)[:, None]
    masks = {"right": mask.long(), "left": mask.flip(1).long()}
    return found | ({"attention_mask": masks[form]} if form in masks else {})


class Module(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, batches, strategy=None, callbacks=(), **options):
    trainer = cases.make_trainer(strategy, callbacks, **options)
    trainer.fit(Module(copy.deepcopy(model)), DataLoader(batches, None))
    return cases.held_weights(trainer)


def fit_plainly(model, batches):
    module = Module(copy.deepcopy(model)).double()
    optimizer = module.configure_optimizers()
    for each in batches:
        optimizer.zero_grad()
        module.training_step(each).backward()
        optimizer.step()
    return module.state_dict()


class Operators(TorchDispatchMode):
    """Notes each operator's name, with the types and sizes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors):
            self.calls.append((op.name(), [(each.dtype, each.shape) for each in tensors]))
        return op(*args, **kwargs or {})

    def counts(self):
        return Counter(name for name, _ in self.calls)


class LastStep(L.Callback):
    """Has a mode of that kind watch the last step's passes."""

    reads_only_totals = True

    def __init__(self, kind):
        self.kind = kind

    def on_train_batch_start(self, trainer, module, _, index):
        if index == trainer.num_training_batches - 1:
            self.mode = self.kind().__enter__()

    def on_before_optimizer_step(self, *_):
        if hasattr(self, "mode"):
            self.mode.__exit__(None, None, None)


def last_step(kind, model, batches, strategy=None, **options):
    fit(model, batches, strategy, [watch := LastStep(kind)], **options)
    return watch.mode


class Kept(MemoryTracker):
    """`kept` is the level when the backward pass starts."""

    kept = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.kept is None and torch._C._current_graph_task_id() != -1:
            self.kept = self.level
        return super().__torch_dispatch__(op, types, args, kwargs)


def fit_each(jobs):
    """Each job is a kind of model, a form of batch and a strategy's arguments."""
    with cases.even_balance():
        return [
            fit(build(kind), [batch(form, 5, seed=seed) for seed in range(2)], strategy)
            for kind, form, strategy in jobs
        ]
