"""Each fine-tuning job as its usual library does it: TRL, transformers or sentence-transformers.

As a program, it trains one, and takes turns step by step. torchrun may start it too.
"""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.jobs import JOBS, PACKAGES, TEACHER, Record
from bench.runs import SCRIPTS
from bench.step_turns import wait_for_turn
from shoal.trainer.system.memory import peak_memory

_PACKAGES = (
    "trl",
    "sentence-transformers",
    "scikit-learn",
    "scipy",
    "joblib",
    "threadpoolctl",
    "narwhals",
)
_FOLDER = SCRIPTS.parent / "build/peers"
_ANSWERS = ("chosen_ids", "rejected_ids")
CLASSES = sorted(PACKAGES)
EXACT = {"bf16": False, "gradient_checkpointing": False}  # TRL's defaults have both


def install() -> None:
    """Into build/peers, unless they can be imported."""
    sys.path.append(str(_FOLDER))
    if not all(map(importlib.util.find_spec, ("trl", "sentence_transformers"))):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip, _FOLDER, *_PACKAGES], check=True, stderr=subprocess.DEVNULL)
        importlib.invalidate_caches()


def _load(kind: str, name: str, **options: Any) -> Any:
    import transformers

    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        name, dtype=torch.float32, **options
    )


def _distilling(model: Any, tokenizer: Any, data: Any, settings: dict[str, Any]) -> Any:
    """The loss of TRL's `GKDTrainer` on the data's own answers, under Shoal's plain template."""
    import transformers
    from trl.experimental.gkd import GKDTrainer

    teacher = _load("CausalLM", TEACHER).eval()

    def encode(record: Record) -> Record:
        question, answer = (message["content"] for message in record["messages"])
        prompt = tokenizer(text := f"User: {question}\n\nAssistant:").input_ids
        tokens = tokenizer(f"{text} {answer}{tokenizer.eos_token}").input_ids
        return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}

    class Distiller(transformers.Trainer):
        def compute_loss(
            self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any
        ) -> Any:
            tokens, labels = inputs["input_ids"][:, :-1], inputs["labels"][:, 1:]
            with torch.no_grad():
                taught = teacher.to(tokens.device)(tokens, use_cache=False).logits
            logits = model(tokens, use_cache=False).logits
            loss = GKDTrainer.generalized_jsd_loss(logits, taught, labels, beta=0)
            return (loss, {}) if return_outputs else loss

    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    data = data.map(encode, remove_columns="messages")
    return Distiller(model, transformers.TrainingArguments(**settings), collate, data, data)


def trainer_for(name: str, model_name: str, data: Any, **settings: Any) -> Any:
    """It trains and evaluates on this data set. The reference of DPO is the job's own model."""
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings |= {
        "output_dir": "peer",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    settings |= {"use_cpu": not torch.cuda.is_available(), "prediction_loss_only": True}
    both = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}
    if name == "DPO":
        is_trained = model_name != JOBS[name].model
        reference = _load("CausalLM", JOBS[name].model) if is_trained else None
        return trl.DPOTrainer(
            _load("CausalLM", model_name), reference, trl.DPOConfig(**settings), **both
        )
    if name == "reward model":
        model = _load("SequenceClassification", model_name, num_labels=1)
        return trl.RewardTrainer(model, trl.RewardConfig(**settings), **both)
    if name == "chat with LoRA":
        import peft

        data = data.map(
            lambda r: {"prompt": r["messages"][:1], "completion": r["messages"][1:]},
            remove_columns="messages",
        )
        lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        return trl.SFTTrainer(
            _load("CausalLM", model_name),
            trl.SFTConfig(**settings),
            train_dataset=data,
            peft_config=lora,
        )
    if name == "distillation":
        return _distilling(_load("CausalLM", model_name), tokenizer, data, settings)
    if name == "embeddings":
        import sentence_transformers as st
        from sentence_transformers.sentence_transformer import losses

        model, arguments = (
            st.SentenceTransformer(model_name),
            st.SentenceTransformerTrainingArguments(**settings),
        )
        return st.SentenceTransformerTrainer(
            model, arguments, data, data, losses.MultipleNegativesRankingLoss(model)
        )
    if name == "classifier":
        model, collate = _load("SequenceClassification", model_name, num_labels=len(CLASSES)), None
        data = data.map(
            lambda r: {**tokenizer(r["text"]), "labels": CLASSES.index(r["label"])},
            remove_columns=data.column_names,
        )
    else:
        model = _load("Seq2SeqLM", model_name, use_cache=False)
        collate = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        data = data.map(
            lambda r: tokenizer(r["source"], text_target=r["target"]),
            remove_columns=data.column_names,
        )
    return transformers.Trainer(
        model, transformers.TrainingArguments(**settings), collate, data, data, tokenizer
    )


def figures(name: str, model_name: str, records: list[Record]) -> dict[str, float]:
    """The peer's loss on the records as one batch, and its own measure of the job's metric."""
    import datasets

    torch.manual_seed(0)
    data = datasets.Dataset.from_list(records)
    trainer = trainer_for(name, model_name, data, per_device_eval_batch_size=len(data), **EXACT)
    logged: dict[str, float] = trainer.evaluate()
    logged |= trainer.state.log_history[-1]
    found = {"val_loss": logged["eval_loss"], "val_accuracy": logged.get("eval_accuracy", 0.0)}
    if name == "classifier":
        from sklearn.metrics import f1_score

        trainer.args.prediction_loss_only = False
        logits, labels, _ = trainer.predict(trainer.eval_dataset)
        found["val_f1"] = f1_score(labels, logits.argmax(1), average="macro")
    if name == "embeddings":
        from sentence_transformers.sentence_transformer.evaluation import (
            InformationRetrievalEvaluator,
        )

        texts = ({str(i): r[key] for i, r in enumerate(records)} for key in ("source", "target"))
        relevant = {str(i): {str(i)} for i in range(len(records))}
        scores = InformationRetrievalEvaluator(*texts, relevant, mrr_at_k=[len(records)])(
            trainer.model
        )
        found["val_mrr"] = scores[f"cosine_mrr@{len(records)}"]
    return found


def run(name: str, path: str, settings: dict[str, Any], ranks: int, address: str) -> dict[str, Any]:
    """A contender of `step_seconds`. Returns the first rank's peak memory, and its set-up time."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    if ranks == 1 and torch.cuda.is_available():  # or it would use them all, by DataParallel
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(
            ","
        )[0]
    if ranks > 1 and not torch.cuda.is_available():
        settings = settings | {"ddp_backend": "gloo"}
    words = [name, path, json.dumps(settings), address]
    subprocess.run([*command, *words], env=environment, stdout=subprocess.DEVNULL, check=True)
    return json.loads(Path(f"{address}.json").read_text())


def _group_as_for_many_records(trainer: Any) -> None:
    """`group_by_length` sorts 50 batches at a time, but not of few records, and not of pairs."""
    from transformers import trainer_pt_utils as utils

    utils.get_length_grouped_indices = partial(utils.get_length_grouped_indices, mega_batch_mult=50)
    data = trainer.train_dataset
    if trainer.args.train_sampling_strategy != "random" and "chosen_ids" in data.column_names:
        trainer.args.remove_unused_columns = False
        trainer.train_dataset = data.map(
            lambda r: {
                "length": len(r.get("prompt_ids", ())) + max(len(r[key]) for key in _ANSWERS)
            }
        )


def _train(name: str, path: str, settings: str, address: str) -> None:
    import datasets
    import transformers
    import trl

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            wait_for_turn(address)

    def timed(self: Any, data: Any, split: str, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = precompute(self, data, split, *args, **kwargs) if split == "train" else data
        found["scoring_s"] += time.perf_counter() - start
        return result

    found: dict[str, Any] = {"scoring_s": 0.0}
    precompute, trl.DPOTrainer._precompute_ref_logps = trl.DPOTrainer._precompute_ref_logps, timed
    # On disk, since TRL's ranks share the reference's scores through a file beside it.
    data = datasets.Dataset.from_json(path, cache_dir=f"{address}.cache")
    trainer = trainer_for(name, JOBS[name].model, data, **json.loads(settings))
    _group_as_for_many_records(trainer)
    trainer.add_callback(Turns())
    trainer.train()
    if trainer.is_world_process_zero():
        found["peak_memory_bytes"] = [peak_memory(trainer.args.device)]
        Path(f"{address}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    _train(*sys.argv[1:])
