"""A GAN, and packages for tables and more forecasting, which each wrap the Trainer."""

import runpy
from pathlib import Path
from typing import Any

import gluonts.torch
import lightning as L
import neuralforecast
import numpy as np
import pandas as pd
import pytorch_lightning as pl
import pytorch_tabular as tabular
import torch
from gluonts.dataset.common import ListDataset
from torch.utils.data import DataLoader

_EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def gan(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """the GAN of `examples/`"""
    module, trainer = (
        runpy.run_path(f"{_EXAMPLES}/gan.py")["Gan"](),
        L.Trainer(**arguments, max_epochs=2),
    )
    trainer.fit(module, DataLoader(torch.randn(21, 2), 8, shuffle=True))
    return trainer, module(3).detach()


class _TakeTrainer(pl.Callback):
    trainer: Any

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self.trainer = trainer


def _fit_gluonts(kind: Any, arguments: dict[str, Any], **settings: Any) -> tuple[Any, Any]:
    series = [{"start": "2020-01-01", "target": np.random.rand(60) + 1} for _ in range(4)]
    own = arguments | {"max_epochs": 1, "enable_checkpointing": True}
    sizes = {"prediction_length": 3, "batch_size": 7, "num_batches_per_epoch": 3}
    output = kind(**sizes, **settings, trainer_kwargs=own).train_model(ListDataset(series, "D"))
    return output.trainer, None


def gluonts_deepar(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """DeepAR"""
    settings = {"freq": "D", "hidden_size": 8, "dropout_rate": 0.0, "lags_seq": [1, 2]}
    return _fit_gluonts(gluonts.torch.DeepAREstimator, arguments, **settings)


def gluonts_patchtst(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """PatchTST"""
    settings = {"patch_len": 4, "stride": 2, "d_model": 8, "dim_feedforward": 8, "dropout": 0.0}
    return _fit_gluonts(gluonts.torch.PatchTSTEstimator, arguments, **settings)


def nhits(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """NHITS, with `predict`"""
    series, time = np.divmod(np.arange(5 * 30), 30)
    table = pd.DataFrame({"unique_id": series, "ds": time, "y": np.random.rand(len(time))})
    own = arguments | {"precision": "32-true", "callbacks": [_TakeTrainer()]}
    sizes = {"mlp_units": [[8, 8]] * 3, "batch_size": 4, "windows_batch_size": 16, "max_steps": 4}
    model = neuralforecast.models.NHITS(3, 6, **sizes, optimizer=torch.optim.SGD, **own)
    (forecaster := neuralforecast.NeuralForecast([model], freq=1)).fit(table)
    taker = forecaster.models[0].trainer_kwargs["callbacks"][0]
    return taker.trainer, torch.tensor(forecaster.predict()["NHITS"].to_numpy())


def ft_transformer(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """FT-Transformer, with `evaluate`"""
    table = pd.DataFrame(np.random.rand(40, 3), columns=list("abc"))
    table = table.assign(kind=np.random.choice(list("xyz"), 40), label=np.arange(40) % 2)
    drops = dict.fromkeys(
        ("attn_dropout", "add_norm_dropout", "ff_dropout", "embedding_dropout"), 0.0
    )
    sizes = {"input_embed_dim": 8, "num_heads": 2, "num_attn_blocks": 2}
    name = "auto" if arguments["strategy"] == "auto" else "shoal"  # its config takes only a name
    pl.strategies.StrategyRegistry.register("shoal", lambda: arguments["strategy"])
    settings: dict[str, Any] = {"trainer_kwargs": {"strategy": name}, "progress_bar": "none"}
    settings |= {"batch_size": 12, "max_epochs": 1, "checkpoints": None, "load_best": False}
    model = tabular.TabularModel(
        data_config=tabular.config.DataConfig(["label"], list("abc"), ["kind"], pin_memory=False),
        model_config=tabular.models.FTTransformerConfig(
            "classification", **sizes, **drops, batch_norm_continuous_input=False
        ),
        optimizer_config=tabular.config.OptimizerConfig("SGD"),
        trainer_config=tabular.config.TrainerConfig(**settings, devices=arguments["devices"]),
    )
    model.fit(table[:30], table[30:])
    return model.trainer, model.evaluate(table[30:], verbose=False)
