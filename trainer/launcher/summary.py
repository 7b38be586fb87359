"""Builds `summary.json`, a run's results, from its events."""

import json
import math
from pathlib import Path
from typing import Any

from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.protocol.events import (
    Chosen,
    Event,
    Measured,
    Saved,
    StagesReady,
    Stepped,
    Validated,
)
from shoal.trainer.protocol.planning import PLANNED_KEYS, Prediction
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system import own_files

FORMAT_VERSION = 1

Summary = dict[str, Any]


def begin(spec: RunSpec) -> Summary:
    """Returns the initial summary. Its status is "failed" until the run ends otherwise."""
    unknown = ("val_loss", "val_samples", "val_accuracy", "samples_per_s")
    unknown_too = ("tokens_per_s", "step_s", "data_wait_s", "peak_memory_bytes", "balance")
    return {
        "format_version": FORMAT_VERSION,
        "status": "failed",
        "steps": spec.start.position.step if spec.start else 0,
        "parameters": spec.parameters,
        "trainable_parameters": spec.trainable_parameters,
        "fused_head": False,
        "passes": None,
        **dict.fromkeys(("stopped_by", "best")),
        **dict.fromkeys((*unknown, *unknown_too)),
        "train_loss": spec.start.checkpoint.metadata.train_loss if spec.start else None,
        "resumed_from": str(spec.start.checkpoint.folder) if spec.start else None,
        "saved_step": None,
        "strategy": spec.config.strategy.name,
        "shard": spec.config.strategy.shard,
        "tensor_parallel": spec.config.strategy.tensor_parallel,
        "context_parallel": spec.config.strategy.context_parallel,
        "chunks": spec.config.chunks,
        "checkpoint": spec.config.checkpoint,
        "schedule": spec.layout.schedule if spec.layout else None,
        **dict.fromkeys(("idle_share", "idle_share_in_theory", "predicted", "mfu")),
        "classes": spec.classes,
        "versions": spec.versions,
        "hardware": spec.hardware,
    }


def update(summary: Summary, event: Event) -> None:
    match event:
        case Chosen(Prediction(choice, step_s, memory)):
            summary |= {key: getattr(choice, key) for key in PLANNED_KEYS}
            summary["predicted"] = {"step_s": step_s, "peak_tensor_bytes": memory}
        case StagesReady(stages) if summary["schedule"] is not None:
            summary["balance"] = [len(stage.layers) for stage in stages]
        case Stepped(step, loss, samples_per_s, tokens_per_s, peaks):
            summary |= {"steps": step} | ({} if loss is None else {"train_loss": loss})
            summary |= {"samples_per_s": samples_per_s, "tokens_per_s": tokens_per_s}
            summary["peak_memory_bytes"] = peaks or summary["peak_memory_bytes"]
        case Validated(_, scores, samples):
            summary |= {key: None for key in summary if key.startswith("val_")}
            summary |= {f"val_{name}": value for name, value in scores.items()}
            summary["val_samples"] = samples
        case Saved(step):
            summary["saved_step"] = step
        case Measured(measurements):
            summary |= measurements


def add_best(summary: Summary, best: Checkpoint | None) -> None:
    if best is not None and (score := best.metadata.monitored) is not None:
        summary["best"] = {"step": best.step, "monitor": score.name, "value": score.value}


def keep_measurements(summary: Summary, earlier: Summary) -> None:
    """Fills gaps from the earlier summary, for a resumed job that has trained no new step."""
    speeds = ("samples_per_s", "tokens_per_s", "step_s", "data_wait_s", "mfu")
    for key in (
        *speeds,
        "saved_step",
        "idle_share",
        "idle_share_in_theory",
        "passes",
        "fused_head",
    ):
        summary[key] = summary[key] or earlier.get(key, summary[key])


def write(summary: Summary, run_dir: Path) -> list[str]:
    """Returns any notice."""
    valid = {  # JSON has no NaN
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in summary.items()
    }
    path = run_dir / "summary.json"
    return own_files.detour_notices(
        path, own_files.publish(path, json.dumps(valid, indent=2) + "\n")
    )
