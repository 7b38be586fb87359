"""Jobs whose last machines are Herring's dedicated servers."""

import re
import sys
import time
from pathlib import Path

import psutil
import pytest
from cases import assert_same_weights
from commands import ROOT, TINY, at_step, finish, summary_of
from hosts import hosts, outcome_of, start_all

from shoal.strategies import ShoalError
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.config.schema import StrategyConfig
from shoal.trainer.config.servers import check_server_nodes
from shoal.trainer.parallelism import replicas
from shoal.trainer.protocol.run_spec import Placement

GPT2 = ROOT / "tests/trainer/checkpoints/stored_v1_gpt2/checkpoints/step_2/assets"  # tied weights
EXACT = (
    "model=hf_causal_lm model.name=gpt2 model.pretrained=false model.dropout=0 data.path=text.txt "
    "data.seq_len=4 data.batch_size=8 trainer.limit_val_batches=1 trainer.precision=64-true "
    "trainer.max_steps=4"
)
SERVED = "strategy.reduce=herring strategy.servers=dedicated strategy.server_nodes"


def settings(servers="dedicated", count=None):
    return StrategyConfig(name="ddp", reduce="herring", servers=servers, server_nodes=count)


@pytest.mark.parametrize(
    ("servers", "count", "words"),
    [
        ("dedicated", None, "does not say how many of the 4 machines"),
        ("dedicated", 4, "leaves none of this job's 4 machines to train"),
        ("per_device", 5, "leaves none"),
        ("per_machine", 2, "is for dedicated servers"),
    ],
)
def test_impossible_servers_are_refused_with_a_fix_that_works(servers, count, words):
    with pytest.raises(ShoalError, match=words) as refusal:
        check_server_nodes(settings(servers, count), nodes=4)
    fix = dict(
        re.findall(r"strategy\.(\w+)=(\w+)", str(refusal.value).split("\n")[1].split(",")[0])
    )
    mended = settings(fix.get("servers", servers), int(fix.get("server_nodes") or count))
    assert check_server_nodes(mended, nodes=4) == 2


@pytest.mark.parametrize(
    ("machines", "servers", "words"),
    [(1, 1, "nothing to sum"), (2, 2, "3 or more"), (4, 2, "carries 2.00 times"), (4, 3, "")],
)
def test_servers_that_cannot_gain_get_a_notice(machines, servers, words):
    placement = Placement("cpu", [0], 1, machines, 1, machines=machines, server_nodes=servers)
    notices = replicas.notices(settings(count=servers), placement, machines)
    assert [words in text for text in notices] == [True] * bool(words)


def kill_a_worker(launcher):
    """Kills a rank or a server: a child of the launcher's fork server."""
    children = psutil.Process(launcher.pid).children()
    next(worker for child in children for worker in child.children()).kill()


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_servers_without_model_or_data_give_one_processs_result_and_end_with_the_job():
    pytest.importorskip("transformers")
    for folder in map(Path, (".", "host0", "host1", "host2")):  # host3 has neither
        folder.mkdir(exist_ok=True)
        (folder / "gpt2").symlink_to(GPT2)
        (folder / "text.txt").write_text((GPT2.parents[2] / "text.txt").read_text() * 5)
    pipe = f"strategy=pipe strategy.stages=2 strategy.shard=optimizer schedule=1f1b {SERVED}=2"
    endless = f"{TINY} strategy=ddp {SERVED}=2 trainer.max_steps=99999"
    lines = [
        f"{EXACT} {pipe} {at_step(2)} run_dir=run trainer.devices=2",
        f"resume=run strategy=ddp {SERVED}=1 callbacks=none trainer.devices={{devices}}",
        f"{endless} run_dir=lost_server",
        f"{endless} run_dir=lost_rank",
    ]
    script = [sys.executable, ROOT / "tests/support/in_turn.py"]
    commands = [
        [*script, *(f"train {line} trainer.num_nodes=4".replace("{devices}", n) for line in lines)]
        for n in "2111"
    ]
    with hosts(4) as bed:
        processes = start_all(bed, commands)
        for victim in (3, 1):
            next(text for text in processes[0].stdout if text.startswith("step 10/"))
            kill_a_worker(processes[victim])
            start = time.monotonic()
            assert next(text for text in processes[0].stdout if "exit" in text) == "exit 1\n"
            assert time.monotonic() - start < 30  # where the time-out is half an hour
        outcomes = [outcome_of(processes, index) for index in range(4)]

    for outcome in outcomes:
        stopped, resumed, lost_server, lost_rank, _ = outcome.err.split("\f")
        assert (stopped, resumed) == ("", "")
        assert re.match(r"The server on \S+ failed.\nIt was killed by SIGKILL.", lost_server)
        assert re.match(r"Rank 1 on \S+ failed.\nIt was killed by SIGKILL.", lost_rank)
    assert re.findall(r"exit (\d+)", outcomes[3].out) == ["130", "0", "1", "1"]
    assert not any(Path("host3").iterdir())
    summary, expected = summary_of("host0/run"), finish(EXACT, "one")
    assert summary["resumed_from"].endswith("step_2")
    assert (summary["hardware"]["ranks"], summary["hardware"]["server_nodes"]) == (4, 1)
    assert summary["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-9)
    assert_same_weights([load_weights("host0/run")], load_weights("one"))
