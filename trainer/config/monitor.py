"""Tells whether more or less of a metric is better."""

import re

from shoal.strategies.errors import ShoalError

_BY_WORD = {
    "min": "loss|error|err|mae|mse|rmse|perplexity|ppl|wer|cer",
    "max": r"accuracy|acc|top\d+|m?iou|dice|f1|auroc|auc|precision|recall|map|mrr|margin|r2|bleu",
}


def mode_of(monitor: str, mode: str) -> str:
    """Returns min or max. For `auto`, the metric's name must tell."""
    if not str(monitor).startswith("val_"):
        name = re.sub(r"^val/", "", str(monitor))
        raise ShoalError(f"monitor={monitor} is no validation metric.\nTry monitor=val_{name}.")
    modes = [m for m, words in _BY_WORD.items() if re.search(f"_({words})(_|$)", monitor.lower())]
    if mode == "auto" and len(modes) != 1:
        raise ShoalError(
            f"Shoal cannot tell whether more or less of monitor={monitor} is better.\n"
            "Try monitor_mode=max, or monitor_mode=min."
        )
    return modes[0] if mode == "auto" else mode


def mode_or_min(monitor: str, mode: str) -> str:
    """For early stopping, which may watch any metric, and whose own default is min."""
    try:
        return mode_of(monitor, mode)
    except ShoalError:
        return "min"
