"""A mistake gets two lines, the cause and the fix, and starts nothing."""

import re
import sys
from pathlib import Path

import pytest
from commands import ROOT, shell, train
from configs import keys_of, run_spec

from shoal.trainer.config.hydra_errors import explain

pytestmark = pytest.mark.usefixtures("scratch")

MISTAKES = {
    "strategy=pipe chunks=0": "Try chunks=4",
    "strategy=pipe chunks=64": "Try chunks=32, or data.batch_size=64.",
    "strategy=ddp data.batch_size=1": "for some of the 2 replicas.\nTry data.batch_size=2",
    "chunks=two": "Try chunks=4",
    "chunks=2,4": "Add -m",
    "strategy=pipe strategy.stages=12": "Try strategy.stages=10 trainer.devices=10",
    "strategy=pipe strategy.balance=[4,4]": "Try strategy.balance=[5,5]",
    "strategy=pipe strategy.balance=[4, 6]": "without spaces",
    "strategy=pipe schedule=zbv strategy.balance=[5,5]": "Try strategy.balance=[3,3,2,2]",
    "strategy=fsdp strategy.shard_group_size=3": "Try strategy.shard_group_size=2",
    "chunk=8": "Try chunks=8",
    "--chunks=8": "Try chunks=8",
    "+chunkz=8": "Try chunks=8",
    "batch_size=8": "Try data.batch_size=8",
    "model.layer=2": "Try model.layers=2",
    "model.variant=b0": "of this model.\nLeave it out, or try model=efficientnet.",
    "+model.layer=2": "Try model.layers=2",
    "model._target_=users.net +model.falt=none": "Try +model.fault=none",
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
    "trainer.precision=16-true": "Try trainer.precision=16-mixed",
    "trainer.accelerator=cuda": "Try trainer.accelerator=cpu",
    "trainer.max_time=00:01:00:00": "try scheduler=constant",
    "optimizer.lr=-1": "Invalid learning rate",
    "model._target_=mine.Net": "there is no module mine",
    "model._target_=users.Net": "Try model._target_=users.net.",
    "trainer.sync_batchnorm=true": "Try strategy=ddp_syncbn.",
    "+trainer.barebones=true": "Shoal does not take",
    "trainer.max_steps=3 trainer.min_epochs=2 trainer.limit_train_batches=9": "max_steps=18",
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
    "strategy=ddp strategy.sync_bn=false model._target_=torch.nn.SyncBatchNorm "
    "+model.num_features=2": "Leave out sync_bn=false",
    "strategy=ddp_herring strategy.servers=per_node": "Try strategy.servers=per_",
    "strategy=ddp_herring strategy.ranks_per_machine=3": "does not divide the 2 ranks",
    "strategy=ddp_herring strategy.wire_dtype=float16": "Try strategy.wire_dtype=bfloat16.",
    "strategy=ddp_herring strategy.servers=dedicated": "this job has no other",
    "strategy=ddp_herring strategy.server_nodes=1": "this job has no other",
    "strategy=auto strategy.servers=dedicated": "no cost model of dedicated servers",
    "strategy=ddp trainer.num_nodes=2": "Start it with torchrun or srun",
    "memory_limit=lots": "Try memory_limit=2GiB",
    "objective=token_per_s": "Try objective=tokens_per_s.",
    "plan.link=fast": "Try plan.link=10Gbit/s",
    "trainer.profiler=torch": "Try trainer.profiler=pytorch.",
    "seed=${nothing}": "Set seed.",
    "model=efficientnet model.drop_path=1": "Try model.drop_path=0.2.",
    "model=efficientnet model.drop_path=some": "Try model.drop_path=0.2.",
}
# The launcher finds these two. The rest stand for each place where a mistake can be found: in
# preparing the command line, in Hydra, in the schema, and in the preflight check.
NEED_THE_COMMAND = {"strategy=ddp trainer.num_nodes=2", "objective=token_per_s"}
NEED_THE_COMMAND |= {"--chunks=8", "chunk=8", "chunks=2,4", "data.batch_size=0", "model.heads=3"}


def refusal(line):
    """The message, from the checks as functions where they can give it."""
    if line not in NEED_THE_COMMAND:
        with pytest.raises(Exception) as caught:  # noqa: PT011 (Hydra's errors are reworded next)
            run_spec(line.split())
        return explain(caught.value, line.split())
    outcome = train(line)
    assert outcome.code == 1
    assert not list(Path().glob("runs/*"))
    return outcome.err


def suggestions(message):
    """Each set of overrides that the message offers to be pasted."""
    fix = message.splitlines()[-1]
    for words in re.findall(r"(?:[Tt]ry|\bor) ((?: ?\+?[\w.]+=\S+)+)", fix):
        if not re.search(r"=[A-Z]+\b", words):  # a value for the user to fill in
            yield words.rstrip(".,").split()


@pytest.mark.parametrize("line", MISTAKES)
def test_is_refused_with_its_fix_and_the_overrides_that_it_suggests_are_accepted(line):
    message = refusal(line)
    assert MISTAKES[line] in message
    assert len(message.splitlines()) == 2
    is_unknown = re.search("is not (a config key|a flag|an argument)|does not take\\.", message)
    kept = line.split()[:-1] if is_unknown else line.split()
    for fix in suggestions(message):
        others = [word for word in kept if word[0] == "+" or not keys_of([word]) & keys_of(fix)]
        assert run_spec([*others, *fix]).parameters, fix


def test_the_suggestions_of_a_message_are_found():
    message = "No.\nTry chunks=32, or a.b=[1,2] c=0.5, or more devices."
    assert list(suggestions(message)) == [["chunks=32"], ["a.b=[1,2]", "c=0.5"]]


def test_help_imports_no_torch_and_lists_the_keys():
    outcome = shell(sys.executable, "-X", "importtime", ROOT / "train.py", "--help")
    assert outcome.code == 0
    assert {"hydra", "torch"} & set(outcome.err.split()) == {"hydra"}
    assert all(word in outcome.out for word in ("bench_lm", "zero_bubble", "batch_size: 32"))
    assert re.search(r"chunks: null +# Micro-batches", outcome.out)
