"""Jobs that run on the simulated device, and alike on the CPU."""

import copy
from functools import partial
from pathlib import Path
from unittest import mock

import any_models
import batchnorm_jobs
import cases
import lightning as L
import llamas
import simulated_device as sim
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

from shoal.strategies.parallel.herring import hook
from shoal.strategies.profiling import layer_timing
from shoal.trainer.checkpoints import tensor_store


class Lengths(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens), torch.full((len(tokens),), tokens.shape[1], device="cpu")


class Packs(nn.Linear):
    """Needs the lengths on the CPU, as a recurrent layer does."""

    def forward(self, state):
        packed = pack_padded_sequence(*state, batch_first=True)
        return super().forward(pad_packed_sequence(packed, batch_first=True)[0])


class Logging(any_models.Stack):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])[:, :3]
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log("right", (logits.argmax(1) == batch[1]).float().mean())
        return {"loss": loss, "logits": logits}


def _build(name):
    """Returns the module, and its training and validation batches."""
    torch.manual_seed(0)
    if name == "batch_norm":
        data = batchnorm_jobs.images(batchnorm_jobs.Job(), 24, 0)
        return batchnorm_jobs.Classifier(batchnorm_jobs.small), [DataLoader(data, 8)] * 2
    if name in ("tied", "lengths"):
        module = cases.Module(case := cases.Case("tied", padding=True))
        if name == "lengths":
            module.layers = nn.Sequential(Lengths(cases.VOCAB, 8), Packs(8, cases.VOCAB))
        return module, cases.loaders(case)
    module = Logging() if name == "logging" else any_models.MODULES[name]()
    return module, [DataLoader(list(module.batches(seed))[:3], None) for seed in (0, 1)]


class Waits(L.Callback):
    """Notes the waits of each optimizer step, and those that come after its last backward pass."""

    reads_only_totals = True

    def __init__(self):
        self.steps, self.late = [], []

    def on_train_start(self, trainer, module):
        optimizer = trainer.optimizers[0]
        optimizer.register_step_post_hook(lambda *_: self.late.append(sim.waits[self.mark :]))
        for parameter in module.parameters():
            if parameter.requires_grad and type(parameter) is nn.Parameter:
                parameter.register_post_accumulate_grad_hook(self._note_backward)
            elif isinstance(parameter, DTensor):
                parameter.register_hook(self._note_backward)

    def _note_backward(self, parameter):
        self.mark = len(sim.waits)

    def on_train_batch_start(self, trainer, module, batch, index):
        if index:
            self.steps.append(sim.waits[:])
        sim.waits.clear()
        self.mark = 0


def run(name, strategy, on_device=False, **options):
    module, data = _build(name)
    if on_device:
        options["accelerator"] = sim.SimulatedAccelerator()
    if options.get("precision") == "16-mixed":
        device = sim.NAME if on_device else "cpu"
        options |= {"precision": None, "plugins": MixedPrecision("16-mixed", device)}
        options["plugins"].autocast_context_manager = mock.MagicMock  # the device has no autocast
        fused = partial(torch.optim.AdamW, eps=1e-2, fused=True)
        module.configure_optimizers = lambda: fused(module.parameters())
    trainer = cases.make_trainer(strategy, [waits := Waits()], max_epochs=2, **options)
    trainer.fit(module, *data)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    counts = {"steps": waits.steps, "late": waits.late}
    return {"weights": cases.held_weights(trainer), "metrics": metrics} | counts


def _herring_as_on_nccl():
    like_nccl = mock.Mock(wraps=dist, group=dist.group)
    like_nccl.get_backend = like_nccl.get_backend_config = lambda group: "nccl"
    slices = hook._SLICE_BYTES | {sim.NAME: 999}
    # This device has no backend to ask whether it coalesces messages.
    dist.batch_isend_irecv = lambda ops: [
        each.op(each.tensor, each.peer, each.group) for each in ops
    ]
    # A future would record events, which this device lacks.
    return mock.patch.multiple(
        hook, dist=like_nccl, Future=lambda devices: torch.futures.Future(), _SLICE_BYTES=slices
    )


def saved_and_read(folder="saved"):
    """Returns the tensors as read back, and the bytes that the host held at each copy."""
    tensors = {str(i): torch.full((1000,), float(i)).to(sim.NAME) for i in range(5)}
    copies, held, to_host = [], [], torch.Tensor.cpu

    def noting(tensor):
        if not tensor.is_cpu:
            copies.append(tensor := to_host(tensor))
            held.append(sum(copy.untyped_storage().nbytes() for copy in copies))
        return tensor

    with mock.patch.object(torch.Tensor, "cpu", noting):
        tensor_store.write(tensors, Path(folder), None)
    return dict(tensor_store.Reader(Path(folder))), held


def run_all(jobs):
    sim.install()
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
    with mock.patch.object(layer_timing, "MAX_ROUNDS", 1), _herring_as_on_nccl():
        results = [run(name, strategy, True, **options) for name, strategy, options in jobs]
    return results if dist.is_initialized() else [*results, saved_and_read()]


def _plain_waits(model, batch):
    """Of a step of a plain loop, which reads its loss as any trainer does."""
    module = llamas.Module(copy.deepcopy(model)).to(sim.NAME)
    sim.waits.clear()
    loss = module.training_step({k: v.to(sim.NAME, non_blocking=True) for k, v in batch.items()})
    loss.backward()
    module.configure_optimizers().step()
    loss.item()
    return sim.waits[:]


def _noting_heads(heads, attend, query, key, *args, **kwargs):
    heads.add(key.shape[1])
    return attend(query, key, *args, **kwargs)


def language_model_waits(jobs):
    """For each job, the waits of a plain loop's step and of Shoal's, and its keys' heads."""
    sim.install()
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
    found = []
    for kind, form, strategy in jobs:
        model, batch, waits = llamas.build(kind), llamas.batch(form), Waits()
        options = {"accelerator": sim.SimulatedAccelerator(), "precision": "32-true"}
        noting = partial(_noting_heads, heads := set(), F.scaled_dot_product_attention)
        with mock.patch.object(F, "scaled_dot_product_attention", noting), cases.even_balance():
            llamas.fit(model, [batch] * 3, strategy, [waits], **options)
        found.append((_plain_waits(model, batch), waits.steps[-1], heads))
    return found


def mistakes():
    sim.install()
    there, found = torch.ones(3, device=sim.NAME), {}
    try:
        there + torch.ones(3)
    except RuntimeError:
        found["mixed"] = "refused"
    copy = (there + torch.tensor(1.0)).to("cpu", non_blocking=True)
    found["early"] = str(copy[0].item())
    there.sum().item()
    return found | {"after waiting": str(copy[0].item()), "waits": len(sim.waits)}
