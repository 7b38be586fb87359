"""Forecasting packages. They build their own data sets, and darts its own Trainer too."""

from typing import Any

import darts
import darts.models
import lightning as L
import numpy as np
import pandas as pd
import pytorch_forecasting as pf
import torch
from lightning.pytorch.loggers import TensorBoardLogger


def _table() -> pd.DataFrame:
    series, time = np.divmod(np.arange(4 * 20), 20)
    value = np.sin(time / 3 + series) + np.random.normal(0, 0.1, len(time)) + series + 2
    return pd.DataFrame({"series": series.astype(str), "time": time, "value": value})


def _fit(kind: Any, arguments: dict[str, Any], shortest: int, **settings: Any) -> tuple[Any, Any]:
    data = pf.TimeSeriesDataSet(
        _table(),
        "time",
        "value",
        ["series"],
        max_encoder_length=8,
        min_encoder_length=shortest,
        max_prediction_length=3,
        static_categoricals=["series"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["value"],
    )
    model = kind.from_dataset(data, hidden_size=8, dropout=0.0, learning_rate=0.01, **settings)
    limits = {"max_epochs": 1, "limit_train_batches": 3, "limit_val_batches": 2}
    own = {"logger": TensorBoardLogger("logs"), "gradient_clip_val": 0.1}
    trainer = L.Trainer(**arguments | limits | own)
    held_out = pf.TimeSeriesDataSet.from_dataset(data, _table(), predict=True)
    loader = held_out.to_dataloader(train=False, batch_size=3)
    trainer.fit(model, data.to_dataloader(train=True, batch_size=7), loader)
    logged = dict(trainer.callback_metrics)
    return trainer, [logged, model.predict(loader, trainer_kwargs=arguments)]


def tft(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """TFT: unequal lengths, plots, `predict`"""
    settings = {"attention_head_size": 2, "hidden_continuous_size": 4, "log_interval": 2}
    return _fit(pf.TemporalFusionTransformer, arguments, 3, **settings)


def deepar(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """DeepAR"""
    return _fit(pf.DeepAR, arguments, 8, rnn_layers=2)


def _fit_darts(kind: Any, arguments: dict[str, Any], **settings: Any) -> tuple[Any, Any]:
    series = darts.TimeSeries.from_values(np.sin(np.arange(40) / 3) + np.random.rand(40))
    model = kind(
        input_chunk_length=6,
        batch_size=9,
        n_epochs=1,
        dropout=0.0,
        random_state=0,
        pl_trainer_kwargs=arguments,
        **settings,
    )
    model.fit(series, val_series=series[20:])
    logged = dict((trainer := model.trainer).callback_metrics)
    return trainer, [logged, torch.from_numpy(model.predict(4).values())]


def darts_nbeats(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """N-BEATS"""
    sizes = {"num_stacks": 3, "num_layers": 2, "layer_widths": 8}
    return _fit_darts(darts.models.NBEATSModel, arguments, output_chunk_length=2, **sizes)


def darts_rnn(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """LSTM"""
    return _fit_darts(darts.models.RNNModel, arguments, model="LSTM", training_length=8)
