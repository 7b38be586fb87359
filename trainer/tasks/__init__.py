"""Tasks: the loss and the metrics for each kind of problem.

Each is returned as (sum, count of targets), so that the mean is the same however a batch is split.
"""

from shoal.trainer.tasks.distillation import Distillation
from shoal.trainer.tasks.dpo import DPO
from shoal.trainer.tasks.embedding import Embedding
from shoal.trainer.tasks.standard import (
    Classification,
    LanguageModel,
    Regression,
    Segmentation,
    SequenceToSequence,
)
from shoal.trainer.tasks.text_classification import TextClassification

__all__ = [
    "DPO",
    "Classification",
    "Distillation",
    "Embedding",
    "LanguageModel",
    "Regression",
    "Segmentation",
    "SequenceToSequence",
    "TextClassification",
]
