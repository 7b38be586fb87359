"""A mistake gets two lines, the cause and the fix, and starts nothing."""

import sys
from pathlib import Path

import pytest
from commands import ROOT, shell, train

pytestmark = pytest.mark.usefixtures("scratch")

MISTAKES = {
    "strategy=pipe chunks=0": "Try chunks=4",
    "strategy=pipe chunks=64": "Try chunks=32, or data.batch_size=64.",
    "chunks=two": "Try chunks=4",
    "chunks=2,4": "Add -m",
    "strategy=pipe strategy.stages=12": "Try strategy.stages=10 trainer.devices=10",
    "strategy=pipe strategy.balance=[4,4]": "Try strategy.balance=[5,5]",
    "strategy=pipe strategy.balance=[4, 6]": "without spaces",
    "strategy=pipe schedule=zbv strategy.balance=[5,5]": "Try strategy.balance=[3,3,2,2]",
    "chunk=8": "Try chunks=8",
    "--chunks=8": "Try chunks=8",
    "+chunkz=8": "Try chunks=8",
    "batch_size=8": "Try data.batch_size=8",
    "model.layer=2": "Try model.layers=2",
    "+model.layer=2": "Try model.layers=2",
    "trainer.max_step=2": "Try trainer.max_steps=2",
    "strategy=pip": "Try strategy=pipe.",
    "checkpoint=allways": "Try checkpoint=always.",
    "schedule=1F1B": "Try schedule=1f1b.",
    "model.norm=prre": "Try model.norm=pre.",
    "model.dim=wide": "must be a whole number",
    "model.heads=3": "Try model.heads=2",
    "model.vocab_size=100": "Try model.vocab_size=null",
    "data.batch_size=0": "must be 1 or more",
    "data.path=nowhere.txt": "nowhere.txt does not exist",
    "data.tokenizer=./nowhere/tokenizer.json": "try data.tokenizer=bytes",
    "trainer.precision=16-mixed": "Try trainer.precision=bf16-mixed",
    "trainer.accelerator=cuda": "Try trainer.accelerator=cpu",
    "trainer.max_time=00:01:00:00": "try scheduler=constant",
    "optimizer.lr=-1": "Invalid learning rate",
    "model._target_=mine.Net": "there is no module mine",
    "model._target_=users.Net": "Try model._target_=users.net.",
    "model._target_=users.TwoInputs strategy=pipe": "nn.Sequential",
    "trainer.sync_batchnorm=true": "Try strategy=ddp_syncbn.",
    "+trainer.barebones=true": "Shoal does not take",
    "trainer.max_steps=3 trainer.min_epochs=2": "Try trainer.max_steps=206",
    "trainer.limit_val_batches=0.001": "Try trainer.limit_val_batches=1",
    "trainer.val_check_interval=999 trainer.check_val_every_n_epoch=2": "n_epoch=null",
    "callbacks=early_stopping trainer.limit_val_batches=0": "Try callbacks=none",
    "task._target_=torch.nn.MSELoss +task.reduction=sum": "Try task.reduction=mean",
    "model._target_=torch.nn.LazyLinear +model.out_features=2": "Give the layer its sizes",
    "data.path=1.10": "data.path=1.10 does not exist",
    "data=shapes": "Try model=efficientnet.",
    "model=efficientnet data=text": "Try model=transformer.",
    "model=efficientnet data=image_folder": "needs data.path",
    "model=efficientnet model.variant=B3": "Try model.variant=b3.",
    "strategy=ddp chunks=17": "Try chunks=16, or data.batch_size=34.",
    "strategy=ddp_syncbn trainer.devices=4 strategy.sync_bn_group_size=3": "group_size=2",
    "strategy=ddp model._target_=torch.nn.SyncBatchNorm +model.num_features=2": "ddp_syncbn",
    "strategy=ddp_herring strategy.servers=per_node": "Try strategy.servers=per_",
    "strategy=ddp_herring strategy.ranks_per_machine=3": "does not divide the 2 ranks",
    "strategy=ddp_herring strategy.wire_dtype=float16": "Try strategy.wire_dtype=bfloat16.",
    "strategy=ddp trainer.num_nodes=2": "Start it with torchrun or srun",
    "memory_limit=lots": "Try memory_limit=2GiB",
    "objective=token_per_s": "Try objective=tokens_per_s.",
    "plan.link=fast": "Try plan.link=10Gbit/s",
    "trainer.profiler=torch": "Try trainer.profiler=pytorch.",
    "seed=${nothing}": "Set seed.",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_is_refused_with_its_fix(line):
    outcome = train(line)
    assert outcome.code == 1
    assert MISTAKES[line] in outcome.err
    assert len(outcome.err.splitlines()) == 2
    assert not list(Path().glob("runs/*"))


def test_help_imports_no_torch_and_lists_the_keys():
    outcome = shell(sys.executable, "-X", "importtime", ROOT / "train.py", "--help")
    assert outcome.code == 0
    assert {"hydra", "torch"} & set(outcome.err.split()) == {"hydra"}
    assert all(word in outcome.out for word in ("bench_lm", "zero_bubble", "batch_size: 32"))
