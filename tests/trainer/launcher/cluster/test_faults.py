"""A job over several hosts that cannot go on ends on all of them, and each says why."""

import re
import time
from pathlib import Path

import pytest
from commands import ROOT, TINY, summary_of, train
from hosts import TRAIN, free_port, has_testbed, hosts, outcome_of, run_all, start_all

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]

TIMEOUT_S = 20


def test_hosts_whose_data_or_configs_differ_are_refused():
    for index, last in enumerate("ab"):
        Path(f"host{index}").mkdir()
        Path(f"host{index}/text.txt").write_text(f"{'some words ' * 900}{last}{' more' * 900}")
    line = f"-m {TINY} data.path=text.txt strategy=ddp trainer.num_nodes=2 run_dir=runs".split()
    for outcome in run_all([*TRAIN, *line, "seed=0,1"], [*TRAIN, *line, "seed=0,2"]):
        assert outcome.code == 1
        data, _, config, _ = outcome.err.splitlines()
        assert data.startswith("The data differs")
        assert re.match(r"The configs differ: seed is 1 for .+, but 2 for ", config)
    assert not list(Path("host0").rglob("summary.json"))


@pytest.mark.parametrize(
    ("index", "words"), [(0, "Machine 1 of 2 did not arrive at"), (1, "Nobody answered at")]
)
def test_a_peer_that_never_arrives_is_named_with_the_address(index, words, monkeypatch):
    port = free_port()
    for name, value in {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "NODE_RANK": index,
    }.items():
        monkeypatch.setenv(name, str(value))
    outcome = train("strategy=ddp trainer.num_nodes=2 strategy.timeout_s=2 run_dir=run")
    assert outcome.code == 1
    assert outcome.err.startswith(f"{words} 127.0.0.1:{port} within 2 s")
    assert not Path("run").exists()


@pytest.mark.parametrize(("fault", "strategy"), [("kill", "pipe"), ("cut", "ddp_herring")])
def test_a_lost_host_ends_the_others_within_the_time_out(fault, strategy):
    if fault == "cut" and not has_testbed():
        pytest.skip("only test hosts have a link to cut")
    line = f"{TINY} strategy={strategy} trainer.max_steps=99999 strategy.timeout_s={TIMEOUT_S}"
    torchrun = "torchrun --nnodes 2 --master-addr host0 --node-rank"
    job = [ROOT / "train.py", *line.split(), "run_dir=run"]
    with hosts(2) as bed:
        processes = start_all(bed, [[*torchrun.split(), index, *job] for index in range(2)])
        next(text for text in processes[0].stdout if text.startswith("step 10/"))
        getattr(bed, fault)(1)
        deadline = time.monotonic() + TIMEOUT_S
        first, second = (outcome_of(processes, i, deadline - time.monotonic()) for i in range(2))
    assert first.code == 1
    assert re.search(rf"^Lost rank 1 on \S+ \({bed.addresses[1]}\)", first.err, re.MULTILINE)
    assert summary_of("host0/run")["error"].startswith("Lost rank 1")
    if fault == "cut":
        assert second.code == 1
        assert "Lost the first machine, at host0:29500" in second.err
