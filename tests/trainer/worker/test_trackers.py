"""W&B's and MLflow's runs are finished with the job's status, and continued on resuming."""

import struct
from pathlib import Path

import pytest
from commands import TINY, at_step, train

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.slow]

JOB = f"{TINY} trainer.log_every_n_steps=1 trainer.max_steps=3 run_dir=run"
DIES = "strategy=ddp +callbacks.dies._target_=mishaps.LastRankDies trainer.max_steps=9"


def wandb_jobs(folder):
    """Each job's run id, exit code and number of losses, from files of under 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        data, records = file.read_bytes()[7:], []
        while len(data) > 7:
            end = 7 + struct.unpack_from("<IH", data)[1]
            records.append(Record.FromString(data[7:end]))
            data = data[end:]
        [code] = [each.exit.exit_code for each in records if each.HasField("exit")]
        keys = [key for r in records for i in r.history.item for key in (i.key, *i.nested_key)]
        yield file.stem, code, keys.count("train/loss")


def test_wandb(scratch, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for part in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{part}_DIR", str(scratch / part))
    assert train(f"{JOB} logger=wandb logger.wandb.offline=true {at_step(1)}").code == 130
    assert train(f"resume=run run_dir=branch {DIES}").code == 1
    assert train("resume=run").code == 0
    (first, *stopped), (second, *finished) = wandb_jobs("run")
    [(branch, *failed)] = wandb_jobs("branch")
    assert (stopped, finished, failed) == ([255, 1], [0, 2], [1, 1])
    assert first == second != branch


def test_mlflow(scratch, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    uri = f"sqlite:///{scratch}/mlflow.db"

    def only_run(uri=uri):
        client = mlflow.MlflowClient(uri)
        [run] = client.search_runs([client.get_experiment_by_name("shoal").experiment_id])
        losses = client.get_metric_history(run.info.run_id, "train/loss")
        return run.info.status, sorted({each.step for each in losses}), run.data.tags

    line = f"{JOB} logger=mlflow logger.mlflow.tracking_uri={uri} {at_step(1)}"
    assert train(line).code == 130
    assert only_run()[:2] == ("KILLED", [1])
    assert train(f"resume=run {DIES}").code == 1
    assert only_run()[:2] == ("FAILED", [1, 2])
    assert train("resume=run trainer.max_steps=4").code == 0
    status, steps, tags = only_run()
    assert (status, steps, tags["resumed.trainer.max_steps"]) == ("FINISHED", [1, 2, 3, 4], "4")
    outcome = train(f"resume=run trainer.max_steps=5 logger.mlflow.tracking_uri={uri}2")
    assert "so it starts a new one" in outcome.out
    assert only_run(f"{uri}2")[:2] == ("FINISHED", [5])
