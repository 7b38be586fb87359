"""`summary.json`: a run's figures, gathered from its events."""

import json
import math
from pathlib import Path
from typing import Any

from shoal.trainer.checkpoints.catalog import write_atomically
from shoal.trainer.events import Chosen, Event, Measured, Saved, Started, Stepped, Validated
from shoal.trainer.plan import Plan
from shoal.trainer.planning.choices import Prediction
from shoal.trainer.planning.questions import CHOSEN

FORMAT_VERSION = 1

Summary = dict[str, Any]


def begin(plan: Plan) -> Summary:
    unknown = ("val_loss", "val_samples", "val_accuracy", "samples_per_s")
    unknown_too = ("tokens_per_s", "step_s", "data_wait_s", "peak_memory_bytes", "balance")
    return {
        "format_version": FORMAT_VERSION,
        "status": "failed",
        "steps": plan.start.position.step if plan.start else 0,
        "parameters": plan.parameters,
        **dict.fromkeys((*unknown, *unknown_too)),
        "train_loss": plan.start.checkpoint.facts.train_loss if plan.start else None,
        "resumed_from": str(plan.start.checkpoint.folder) if plan.start else None,
        "saved_step": None,
        "strategy": plan.config.strategy.name,
        "chunks": plan.config.chunks,
        "checkpoint": plan.config.checkpoint,
        "schedule": plan.layout.schedule if plan.layout else None,
        **dict.fromkeys(("idle_share", "idle_share_in_theory", "predicted")),
        "classes": plan.classes,
        "versions": plan.versions,
        "hardware": plan.hardware,
    }


def update(summary: Summary, event: Event) -> None:
    match event:
        case Chosen(Prediction(choice, step_s, memory)):
            summary |= {key: getattr(choice, key) for key in CHOSEN}
            summary["predicted"] = {"step_s": step_s, "peak_tensor_bytes": memory}
        case Started(stages) if summary["schedule"] is not None:
            summary["balance"] = [len(stage.layers) for stage in stages]
        case Stepped(step, loss, samples_per_s, tokens_per_s, peaks):
            summary |= {"steps": step, "train_loss": loss}
            summary |= {"samples_per_s": samples_per_s, "tokens_per_s": tokens_per_s}
            summary["peak_memory_bytes"] = peaks or summary["peak_memory_bytes"]
        case Validated(_, scores, samples):
            summary |= {f"val_{name}": value for name, value in scores.items()}
            summary["val_samples"] = samples
        case Saved(step):
            summary["saved_step"] = step
        case Measured(figures):
            summary |= figures


def keep_measured(summary: Summary, earlier: Summary) -> None:
    """For a job that has added no step to its run."""
    speeds = ("samples_per_s", "tokens_per_s", "step_s", "data_wait_s")
    for key in (*speeds, "saved_step", "idle_share", "idle_share_in_theory"):
        summary[key] = summary[key] or earlier.get(key)


def write(summary: Summary, run_dir: Path) -> None:
    valid = {  # JSON has no NaN
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in summary.items()
    }
    write_atomically(run_dir / "summary.json", json.dumps(valid, indent=2) + "\n")
