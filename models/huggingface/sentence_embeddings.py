"""Pools a model's states into one vector, and reads and writes sentence-transformers' files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.models.huggingface import files
from shoal.models.huggingface.auto import Extras

Pooling = Literal["mean", "cls", "max", "lasttoken"]

PROMPTS_FILE = "config_sentence_transformers.json"
_SETTINGS_FILE = "embedding.json"  # in a checkpoint
_FLAGS = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}


class Settings(NamedTuple):
    pooling: str = "mean"
    normalizes: bool = True
    max_len: int | None = None


def _json(source: str, file: str) -> Any:
    path = files.find(source, file)
    return json.loads(path.read_text("utf-8-sig")) if path else {}


def read_settings(source: str, name: str) -> Settings:
    """Refuses a model whose files ask for more than pooling and normalising."""
    if Path(source, _SETTINGS_FILE).is_file():
        return Settings(**_json(source, _SETTINGS_FILE)["settings"])
    if not (modules := _json(source, "modules.json")):
        return Settings()
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    pooling = _json(source, f"{kinds.get('Pooling', '1_Pooling')}/config.json")
    modes = [
        k.removeprefix("pooling_mode_")
        for k, on in pooling.items()
        if on and k.startswith("pooling_mode_")
    ]
    named = pooling.get("pooling_mode") or [
        {v: k for k, v in _FLAGS.items()}.get(m, m) for m in modes
    ]
    mode = named if isinstance(named, str) else " and ".join(named) or "mean"
    transformer = _json(source, "sentence_bert_config.json")
    others = [
        f"a {kind} module" for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")
    ]
    others += [f"the pooling {mode}"] * (mode not in get_args(Pooling))
    others += ["include_prompt=false"] * (pooling.get("include_prompt") is False)
    others += ["do_lower_case"] * bool(transformer.get("do_lower_case"))
    others += ["a default prompt"] * bool(_json(source, PROMPTS_FILE).get("default_prompt_name"))
    if others:
        raise ValueError(
            f"model.name={name} has {others[0]}, which Shoal would leave out. Try another model, "
            "or "
            "a module that returns the vectors, as model._target_ with task=embedding."
        )
    usual = _json(source, "tokenizer_config.json").get("model_max_length")  # as newer ones save it
    longest = transformer.get("max_seq_length") or (usual if (usual or 0) < 1 << 20 else None)
    return Settings(mode, "Normalize" in kinds, longest)


class EmbeddingExtras(Extras):
    methods = (*Extras.methods, "embed")

    def embed(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """One vector for each text. They are padded on the right."""
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        settings, mask = self.model.embedding_settings, attention_mask[..., None]
        if settings.pooling == "cls":
            vectors = states[:, 0]
        elif settings.pooling == "max":
            vectors = states.masked_fill(mask == 0, -torch.inf).amax(1)
        else:
            if settings.pooling == "lasttoken":
                mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
            vectors = (states * mask).sum(1) / mask.sum(1)
        return F.normalize(vectors, dim=-1) if settings.normalizes else vectors

    def assets(self) -> dict[str, str]:
        stored = {"version": 1, "settings": self.model.embedding_settings._asdict()}
        return super().assets() | {_SETTINGS_FILE: json.dumps(stored)}

    def export_folder(self, folder: Path, read: Callable[[str], Tensor]) -> None:
        """In the form that every version of sentence-transformers opens."""
        super().export_folder(folder, read)
        (folder / _SETTINGS_FILE).unlink()
        settings = self.model.embedding_settings
        kinds = ["Transformer", "Pooling", *["Normalize"] * settings.normalizes]
        pooling = {
            f"pooling_mode_{flag}": mode == settings.pooling for mode, flag in _FLAGS.items()
        }
        texts = {
            "modules.json": [
                {
                    "idx": i,
                    "name": str(i),
                    "path": f"{i}_{kind}" * bool(i),
                    "type": f"sentence_transformers.models.{kind}",
                }
                for i, kind in enumerate(kinds)
            ],
            "1_Pooling/config.json": {"word_embedding_dimension": self.model.config.hidden_size}
            | pooling,
            "sentence_bert_config.json": {"max_seq_length": settings.max_len},
        }
        for number, kind in list(enumerate(kinds))[1:]:
            (folder / f"{number}_{kind}").mkdir()
        for name, values in texts.items():
            (folder / name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
