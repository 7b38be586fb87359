"""Runs each recipe under stock Lightning and under Shoal's strategies, and prints the table."""

import contextlib
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module, metadata
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from bench.runs import print_table
from lightning.pytorch.plugins.environments import LightningEnvironment

from shoal.strategies import DataParallelStrategy, PipelineStrategy, ShoalError, SingleStrategy
from shoal.strategies.errors import ShoalWarning
from shoal.strategies.parallel.sharding.dtensors import whole

Recipe = Callable[[dict[str, Any]], tuple[Any, Any]]

# By the package that has the model: the file here, and the recipes in it.
RECIPES = {
    "pytorch-forecasting": ("forecasting", "tft", "deepar"),
    "darts": ("forecasting", "darts_nbeats", "darts_rnn"),
    "chemprop": ("graphs", "mpnn"),
    "torch_geometric": ("graphs", "gcn", "lazy_sage"),
    "lightly": ("self_supervised", "simclr", "moco", "byol", "dino"),
    "lightning": ("others", "gan"),
    "gluonts": ("others", "gluonts_deepar", "gluonts_patchtst"),
    "neuralforecast": ("others", "nhits"),
    "pytorch_tabular": ("others", "ft_transformer"),
}
_COLUMNS = ("single", "ddp", "pipe", "fsdp")
_TOLERANCE, _TIMEOUT_S = 1e-6, 120


def _arguments(column: str) -> dict[str, Any]:
    ranks = {"cluster_environment": LightningEnvironment()}
    strategy = {
        "stock": lambda: "auto",
        "single": lambda: SingleStrategy(chunks=3),
        "ddp": lambda: DataParallelStrategy(**ranks),
        "pipe": lambda: PipelineStrategy(chunks=2, **ranks),
        "fsdp": lambda: DataParallelStrategy(shard="all", **ranks),
    }[column]()
    hidden = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    devices = 2 if dist.is_initialized() else 1
    own = {"strategy": strategy, "accelerator": "cpu", "devices": devices, "precision": "64-true"}
    return own | dict.fromkeys(hidden, False)


def _rank(recipe: Recipe, column: str, rank: int, ranks: int, folder: Path) -> None:
    os.chdir(folder)
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if ranks > 1:
        store, timeout = f"file://{folder}/store", timedelta(seconds=_TIMEOUT_S)
        dist.init_process_group("gloo", store, timeout, ranks, rank)
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            L.seed_everything(0)
            trainer, others = recipe(_arguments(column))
        state = getattr(trainer.strategy, "local_state_dict", trainer.lightning_module.state_dict)()
        found = {key: whole(x) for key, x in state.items() if isinstance(x, torch.Tensor)}
        found |= {f"logged {key}": value for key, value in trainer.callback_metrics.items()}
        own = [str(each.message) for each in said if each.category is ShoalWarning]
        torch.save((found | {"others": others}, own), f"result{rank}")
        dist.barrier() if ranks > 1 else None
    except Exception as error:
        verdict = "refused" if isinstance(error, ShoalError) else "crashed"
        Path(f"error{time.monotonic_ns()}").write_text(f"{verdict}\n{traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def _run(recipe: Recipe, column: str) -> list[Any] | str:
    """Each rank's result, or else a verdict with its reason on the following lines."""
    ranks, fork = 1 if column in ("stock", "single") else 2, multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        jobs = [(recipe, column, rank, ranks, Path(name)) for rank in range(ranks)]
        processes = [fork.Process(target=_rank, args=job) for job in jobs]
        for process in processes:
            process.start()
        while alive := [each.sentinel for each in processes if each.is_alive()]:
            if any(each.exitcode for each in processes) or not wait(alive, _TIMEOUT_S):
                break
        codes = [each.exitcode for each in processes]
        for process in processes:
            process.kill()
            process.join()
        if errors := sorted(Path(name).glob("error*")):
            return errors[0].read_text()
        if codes != [0] * ranks:
            return f"crashed\nThe ranks' statuses are {codes}."
        return [torch.load(Path(name, f"result{r}"), weights_only=False) for r in range(ranks)]


def _verdict(ranks: list[Any] | str, expected: dict[str, Any]) -> str:
    if isinstance(ranks, str):
        return ranks
    if differing := {key for found, _ in ranks for key in found} ^ expected.keys():
        return f"wrong\nOnly one side has {differing}."
    try:
        for found, _ in ranks:
            wanted = {key: expected[key] for key in found}
            close = {"rtol": _TOLERANCE, "atol": _TOLERANCE, "equal_nan": True}
            torch.testing.assert_close(found, wanted, check_dtype=False, **close)
    except AssertionError as error:
        return f"wrong\n{error}"
    said = [text for _, own in ranks for text in own]
    return f"exact, with a warning\n{said[0]}" if said else "exact"


def main(names: list[str]) -> None:
    logging.disable(logging.WARNING)
    rows, columns = [], [name for name in names if name in _COLUMNS] or _COLUMNS
    for package, (file, *recipes) in RECIPES.items():
        for name in recipes if set(names) <= set(_COLUMNS) else filter(names.__contains__, recipes):
            with contextlib.redirect_stdout(sys.stderr):
                recipe = getattr(import_module(f"projects.{file}"), name)
            if isinstance(stock := _run(recipe, "stock"), str):
                sys.exit(f"{name} fails without Shoal: {stock}")
            verdicts = [_verdict(_run(recipe, column), stock[0][0]) for column in columns]
            for column, verdict in zip(columns, verdicts, strict=True):
                print(name, column, verdict, file=sys.stderr, flush=True)
            version = f"{package} {metadata.version(package)}"
            rows.append([version, recipe.__doc__, *(v.partition("\n")[0] for v in verdicts)])
    print(f"torch {torch.__version__}; Lightning {L.__version__}.\n")
    print_table(["package", "model", *(f"`{column}`" for column in columns)], rows)
    sys.exit(any(cell in ("wrong", "crashed") for row in rows for cell in row))


if __name__ == "__main__":
    main(sys.argv[1:])
