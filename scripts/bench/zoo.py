"""Tiny, untrained versions of transformers' architectures, and two training steps of each.

A model is transformers' own class, from its default config with the sizes turned down.
"""

import copy
import logging
import re
import warnings
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers.models.auto import modeling_auto

from shoal.strategies import DataParallelStrategy, PipelineStrategy, ShoalError
from shoal.strategies.errors import ShoalWarning
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in
from shoal.strategies.parallel.sharding.dtensors import whole
from shoal.strategies.parallel.split.tensor import SplitTensor
from shoal.strategies.parallel.stages.absent import Absent

VOCAB, SAMPLES, LENGTH, PIXELS = 128, 5, 12, 64
CHUNKS, RATE, MAX_PARAMETERS = 3, 0.01, 30e6
BALANCED = "+balancing"  # after the name of a mixture of experts, to turn its balancing loss on
KINDS = {
    "causal_lm": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (
        "AutoModelForSeq2SeqLM",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
    "image": (
        "AutoModelForImageClassification",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
}
# Each pattern matches the configs' many names for one kind of size.
_SIZES = {
    r"hidden_size|n_embd|d_model|dim|emb(ed)?_dim|embedding_size|word_embed_proj_dim": 32,
    r"intermediate_size(_mlp)?|n_inner|d_?ff|hidden_dim|ffn_hidden_size": 48,
    r"((en|de)coder_)?ffn_dim": 48,
    r"(moe|shared|shared_expert)_intermediate_size|(kv|q)_lora_rank": 16,
    r"((qk_[nr]ope|v)_)?head_dim|d_kv|patch_size|mamba_(chunk_size|d_state)": 8,
    r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers|rotary_dim": 4,
    r"(num|encoder|decoder)_attention_heads|n_heads?|num_(key_value_)?heads": 4,
    r"num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok": 2,
    r"n_group|topk_group": 1,
    r"vocab_size|max_position_embeddings|n_positions": VOCAB,
    r"image_size": PIXELS,
}
_ATTENTION = re.compile(r"att(entio)?n|\.att\.|mha")
_RANDOM = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")


def names() -> list[str]:
    return [f"{kind}/{name}" for kind, (_, mapping) in KINDS.items() for name in mapping]


def _small_value(key: str, value: Any) -> Any:
    if key.endswith("_token_id") and isinstance(value, int | list):
        return {"pad_token_id": 0, "bos_token_id": 1}.get(key, 2)
    if isinstance(value, float) and _RANDOM.search(key):
        return 0.0
    sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
    return next(sizes, value) if type(value) is int else value


def has_balancing_loss(name: str) -> bool:
    return hasattr(transformers.CONFIG_MAPPING[name.split("/")[1]], "output_router_logits")


def build(name: str) -> Any:
    """BatchNorm is in eval mode, since it would otherwise see a micro-batch."""
    kind, model_type = name.removesuffix(BALANCED).split("/")
    is_balanced = name.endswith(BALANCED)
    config_class = transformers.CONFIG_MAPPING[model_type]
    usual = config_class().to_dict()
    config = config_class(**{k: s for k, v in usual.items() if (s := _small_value(k, v)) != v})
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    if has_balancing_loss(name := f"{kind}/{model_type}"):
        config.output_router_logits = is_balanced
    auto = getattr(transformers, KINDS[kind][0])
    with torch.device("meta"):
        if sum(p.numel() for p in auto.from_config(config).parameters()) > MAX_PARAMETERS:
            raise ValueError("It has sizes that are not turned down here.")
    torch.manual_seed(0)
    model = auto.from_config(config, experts_implementation="eager").double().train()
    for norm in batch_norms_in(model):
        norm.eval()
    return model


def batches(name: str) -> list[dict[str, Tensor]]:
    """Two batches. Texts are padded to different lengths."""
    generator, made = torch.Generator().manual_seed(0), []
    for _ in range(2):
        if name.startswith("image/"):
            pixels = torch.randn(
                SAMPLES, 3, PIXELS, PIXELS, generator=generator, dtype=torch.float64
            )
            made.append({"pixel_values": pixels, "labels": torch.arange(SAMPLES) % 2})
            continue
        tokens = torch.randint(3, VOCAB, (SAMPLES, LENGTH), generator=generator)
        mask = torch.arange(LENGTH) < LENGTH - 2 * torch.arange(SAMPLES)[:, None]
        labels = torch.where(mask, tokens, -100)
        made.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})
    return made


def train_plainly(model: Any, name: str, seed: int, roll: int = 0) -> dict[str, Tensor]:
    """The parameters after a loop over the whole batches, with none of Shoal in it.

    `roll` moves the samples round within each batch, which only changes the rounding.
    """
    model, _ = copy.deepcopy(model), torch.manual_seed(seed)
    model.config.use_cache = model.config.get_text_config().use_cache = False
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    torch.set_default_dtype(torch.float64)  # as under Lightning's 64-true
    try:
        for batch in batches(name):
            optimizer.zero_grad()
            model(**{key: rows.roll(roll, 0) for key, rows in batch.items()}).loss.backward()
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    return dict(model.named_parameters())


class Module(L.LightningModule):
    """An ordinary LightningModule round one of transformers' models."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return self.model(**batch).loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), RATE)


def has_plan(model: Any) -> bool:
    """Whether transformers has a plan for its tensor parallelism."""
    return bool(getattr(model.config.get_text_config(), "base_model_tp_plan", None))


def _split_parts(model: Any) -> list[str]:
    """Of attention and feed-forward, those in which tensor parallelism has split a matrix.

    Their names tell them apart. A feed-forward counts only with any stack of experts.
    """
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    others = {id(p) for part in ends if part is not None for p in part.parameters()}
    named = [(n, p) for n, p in model.named_parameters() if p.dim() > 1 and id(p) not in others]
    names = [name for name, p in named if isinstance(p, DTensor)]
    stacks = (p for name, p in named if "experts." in name and p.dim() == 3)
    found = {
        "attention": any(map(_ATTENTION.search, names)),
        "feed-forward": not all(map(_ATTENTION.search, names))
        and all(isinstance(p, DTensor) for p in stacks),
    }
    return [part for part, is_split in found.items() if is_split]


class _Gathers(L.Callback):
    """Counts, over the last step, the activations that blocks have had to gather."""

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        axis, self.sizes = trainer.strategy.engine.axes.context, []

        def gather(part: Tensor, cut: Any) -> Tensor:
            is_in_block = SplitTensor.viewed is not None and not axis.is_simulated
            self.sizes += [part.numel()] * (is_in_block and part.is_floating_point())
            return type(axis).gather(axis, part, cut)

        axis.gather = gather


def compare(name: str, schedule: str, checkpoint: str, axis: str = "") -> dict[str, Any]:
    """Trains a model over the job's ranks, and without. Every rank must call it.

    They form a pipeline, or else the `axis` "tensor" or "context".

    Returns the `verdict`: "exact", "rounding" or "wrong", with the largest `error` and the last
    step's `passes`; or "refused", "random" or "unbuilt", with the `reason`.
    """
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    try:
        model = build(name)
        expected = train_plainly(model, name, seed=dist.get_rank())
        if not all(weight.isfinite().all() for weight in expected.values()):
            raise ValueError("Its gradients are not finite.")
    except Exception as error:
        return {"verdict": "unbuilt", "reason": repr(error)[:200]}
    options: dict[str, Any] = {"cluster_environment": LightningEnvironment()}
    if axis:
        options[f"{axis}_parallel"] = dist.get_world_size()
    kind = DataParallelStrategy if axis else partial(PipelineStrategy, schedule=schedule)
    strategy, gathers = kind(CHUNKS, checkpoint, **options), _Gathers()
    trainer = L.Trainer(
        strategy=strategy,
        callbacks=[gathers] * (axis == "context"),
        accelerator="cpu",
        devices=dist.get_world_size(),
        precision="64-true",
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    said: list[str] = []
    strategy.inform = said.append
    loader: Any = DataLoader(batches(name), batch_size=None)  # type: ignore[arg-type]
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(Module(model), loader, loader)
    except ShoalError as error:
        return {"verdict": "refused", "reason": str(error)}
    held = {key: whole(p) for key, p in model.named_parameters() if not isinstance(p, Absent)}
    errors = [
        (p - expected[key]).abs().nan_to_num(1).max().item() for key, p in held.items() if p.numel()
    ]
    checksum = sum(weight.sum().item() for weight in expected.values())
    worst, keys, checksums = zip(
        *strategy.gather_objects((max(errors, default=0), set(held), checksum)), strict=True
    )
    if len(set(checksums)) > 1:
        return {"verdict": "random", "reason": "It draws random numbers that no setting turns off."}
    error = max(worst) if set().union(*keys) == expected.keys() else 1.0
    shares = [len(own) / len(expected) for own in keys]
    said += [str(each.message) for each in caught if each.category is ShoalWarning]
    verdict = "exact"
    if axis and 1e-9 < error <= 1e-6:  # each rank's term of a gradient goes through float32 norms
        verdict = "rounding"
    elif error > 1e-9:
        others = (train_plainly(build(name), name, 0, roll) for roll in range(1, SAMPLES))
        noise = max((own[key] - expected[key]).abs().max() for own in others for key in own)
        verdict = "rounding" if error <= 3 * noise else "wrong"
    return {
        "verdict": verdict,
        "error": error,
        "passes": strategy.passes,
        "shares": shares,
        "has_plan": has_plan(model),
        "split": _split_parts(model) if axis else [],
        "gathers": len(getattr(gathers, "sizes", ())),
        "said": strategy.gather_objects(said)[0],
    }
