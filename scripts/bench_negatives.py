"""In-batch negatives over a large batch, beside a mean loss and sentence-transformers' cached loss.

All train one small BERT, with random weights and no dropout, on one device. They take turns step by
step. sentence-transformers is installed into a temporary folder, unless it can be imported.
"""

import argparse
import importlib.util
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
import transformers
from bench.live_tensors import History
from bench.runs import describe_cpu, print_table, ratio, with_range
from torch import Tensor, nn

from shoal.strategies import SingleStrategy

PAIRS, CHUNKS, LENGTH, VOCAB, SCALE = 1024, 64, 32, 1000, 20.0
SMALL = f"plain torch, {PAIRS // CHUNKS} pairs"
MEAN, NEGATIVES = "Shoal, a mean loss", "Shoal, in-batch negatives"
CACHED = "sentence-transformers' cached loss"
_PEER = ("sentence-transformers", "scikit-learn", "scipy", "joblib", "threadpoolctl", "narwhals")
UNTIMED = 2  # rounds: one warms up, and one counts the memory


class Encoder(nn.Module):
    """It has the interface that sentence-transformers' losses call."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(vocab_size=VOCAB, num_hidden_layers=4, **sizes, **rates)
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def __getitem__(self, index: int) -> nn.Module:
        return self.bert

    def forward(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"sentence_embedding": self.bert(features["input_ids"])[0].mean(1)}


class Contest(L.LightningModule):
    """Its steps alternate between Shoal's two losses, and the others run after every second one."""

    def __init__(self) -> None:
        from sentence_transformers.sentence_transformer import losses

        super().__init__()
        self.encoder = Encoder()
        self.rivals = {CACHED: losses.CachedMultipleNegativesRankingLoss(self.encoder, SCALE)}
        self.rivals[CACHED].mini_batch_size = PAIRS // CHUNKS
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.peaks: dict[str, int] = {}
        self.grads: dict[str, Tensor] = {}

    def loss(self, batch: list[Tensor], has_negatives: bool) -> Tensor:
        outputs = (self.encoder({"input_ids": ids})["sentence_embedding"] for ids in batch)
        queries, answers = map(F.normalize, outputs)
        if not has_negatives:
            return (queries - answers).square().sum(1).mean()
        labels = torch.arange(len(queries), device=queries.device)
        return F.cross_entropy(SCALE * queries @ answers.T, labels)

    @contextmanager
    def measuring(self, name: str, number: int) -> Iterator[None]:
        self.zero_grad()
        with History() if number == 1 else ExitStack() as history:
            start = time.perf_counter()
            yield
            grads = [p.grad for p in self.parameters() if p.grad is not None]
            grads[0].sum().item()  # which waits for a GPU
        self.seconds[name] += [time.perf_counter() - start] * (number >= UNTIMED)
        self.grads[name] = nn.utils.parameters_to_vector(grads)
        if isinstance(history, History):
            self.peaks[name] = history.peak_without(grads)

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        self.turn = ExitStack()
        self.turn.enter_context(self.measuring((MEAN, NEGATIVES)[index % 2], index // 2))

    def training_step(self, batch: Any, index: int) -> Tensor:
        return self.loss(batch, has_negatives=bool(index % 2))

    def on_after_backward(self) -> None:
        self.turn.close()

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if index % 2:
            with self.measuring(CACHED, index // 2):
                self.rivals[CACHED]([{"input_ids": ids} for ids in batch], None).backward()
            with self.measuring(SMALL, index // 2):
                self.loss([ids[: PAIRS // CHUNKS] for ids in batch], True).backward()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.0)  # so that all have the same weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        if importlib.util.find_spec("sentence_transformers") is None:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            subprocess.run([*pip, folder, *_PEER], check=True, stderr=subprocess.DEVNULL)
            sys.path.append(folder)
        L.seed_everything(0)
        contest, batch = Contest(), list(torch.randint(VOCAB, (2, PAIRS, LENGTH)))
        batches: Any = [batch] * 2 * (rounds + UNTIMED)
        trainer = L.Trainer(strategy=SingleStrategy(CHUNKS), max_epochs=1, barebones=True)
        trainer.fit(contest, torch.utils.data.DataLoader(batches, batch_size=None))
    is_cuda = trainer.strategy.root_device.type == "cuda"
    machine = torch.cuda.get_device_name() if is_cuda else describe_cpu()
    version = sys.modules["sentence_transformers"].__version__
    print(f"{machine}; sentence-transformers {version}. {rounds} rounds.\n")
    seconds, peaks = contest.seconds, contest.peaks
    print_table(
        ["", "activations, MiB", "over the first", "s a step", "over the mean loss"],
        (
            [name, f"{peaks[name] / 2**20:.1f}", f"{peaks[name] / peaks[SMALL]:.2f}"]
            + [with_range(seconds[name]), ratio(seconds[name], seconds[MEAN])] * (name != SMALL)
            + ["", ""] * (name == SMALL)
            for name in (SMALL, MEAN, NEGATIVES, CACHED)
        ),
    )
    gap = (contest.grads[NEGATIVES] - contest.grads[CACHED]).norm() / contest.grads[CACHED].norm()
    print(f"Shoal's gradient differs from sentence-transformers' by {gap:.0e} of its norm.")


if __name__ == "__main__":
    main()
