"""Reads and writes a Hugging Face model's files, in a folder or from the hub. None is ever run."""

import functools
import json
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "chat_template.jinja"),
)
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"
_PICKLED_FILE = "pytorch_model.bin"


def fetch(name: str, file: str) -> Path | None:
    """Returns a file of the folder or hub model `name`, or None if it has no such file.

    A copy on disk wins, so that all ranks read the same, and a run needs the network only once.
    """
    if (local := Path(name).expanduser()).exists():
        return local / file if (local / file).is_file() else None
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if (cached := huggingface_hub.try_to_load_from_cache(name, file)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except EntryNotFoundError as error:
        if isinstance(error, LocalEntryNotFoundError):  # the hub is out of reach
            raise
        return None


def find(name: str, file: str) -> Path | None:
    """As `fetch`, with any failure worded as a mistake in `model.name`."""
    try:
        return fetch(name, file)
    except Exception as error:
        if type(error).__name__ == "GatedRepoError":
            raise ValueError(
                f"model.name={name} is gated, and needs an account that has accepted its terms. "
                f"Try accepting them at https://huggingface.co/{name}, and then running "
                "hf auth login or setting HF_TOKEN."
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ValueError(
            f"model.name={name} is no folder, and the hub did not give its {file}: {reason}. "
            "Try another spelling, or the path of a folder with the model."
        ) from error


def find_optional(name: str, file: str) -> Path | None:
    """As `find`, but returns None on any failure.

    Offline, or through a mirror, a file that is absent looks like one that is out of reach.
    """
    try:
        return find(name, file)
    except ValueError:
        return None


def read_config(name: str) -> dict[str, Any]:
    if (path := find(name, "config.json")) is None:
        raise ValueError(f"model.name={name} has no config.json. Try the model's own folder.")
    values: dict[str, Any] = json.loads(path.read_bytes())
    if values.get("quantization_config"):
        raise ValueError(
            f"model.name={name} is quantised, which Shoal does not support. Try the model that it "
            "was made from."
        )
    return values


def read_texts(name: str, files: Iterable[str]) -> dict[str, str]:
    """The text of each of these files that the model has."""
    paths = {file: find_optional(name, file) for file in files}
    return {file: path.read_text("utf-8-sig") for file, path in paths.items() if path}


def write_texts(folder: Path, texts: dict[str, str], dtype: torch.dtype) -> None:
    """Writes the small files that go with weights of that type."""
    for name, text in texts.items():
        if name == "config.json":  # with a stale dtype, from_pretrained would round the weights
            values = {k: v for k, v in json.loads(text).items() if k != "torch_dtype"}
            text = (
                json.dumps(values | {"dtype": str(dtype).removeprefix("torch.")}, indent=2) + "\n"
            )
        (folder / name).write_text(text, encoding="utf-8")


def _weight_files(name: str) -> list[Path]:
    for single in (WEIGHTS_FILE, _PICKLED_FILE):
        if path := find_optional(name, single):
            return [path]
        if index := find_optional(name, f"{single}.index.json"):
            parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            paths = {part: find(name, Path(part).name) for part in parts}
            if absent := [part for part, path in paths.items() if path is None]:
                raise ValueError(f"model.name={name} lacks {absent[0]}. Try fetching it again.")
            return list(filter(None, paths.values()))
    find(name, WEIGHTS_FILE)  # raises with the cause, if the hub was out of reach
    raise ValueError(
        f"model.name={name} has no {WEIGHTS_FILE}. Try saving it again with save_pretrained."
    )


def _is_pickled(path: Path) -> bool:
    return path.match("pytorch_model*.bin")


@functools.lru_cache(maxsize=1)
def _unpickled(path: Path) -> dict[str, Tensor]:
    """The tensors of a file from `torch.save`, mapped and not read. It can run no code."""
    tensors: dict[str, Tensor] = torch.load(
        path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
    )
    return tensors


def locate_weights(name: str) -> dict[str, Path]:
    """Returns the file that holds each tensor, by the tensor's name."""
    locations: dict[str, Path] = {}
    for path in _weight_files(name):
        try:
            if _is_pickled(path):
                locations |= dict.fromkeys(_unpickled(path), path)
                continue
            with safetensors.safe_open(path, "pt") as file:
                locations |= dict.fromkeys(file.keys(), path)
        except (
            safetensors.SafetensorError,
            pickle.UnpicklingError,
            RuntimeError,
            EOFError,
        ) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise ValueError(f"{path} is damaged: {reason}. Try fetching it again.") from error
    return locations


def read_tensor(path: Path, key: str) -> Tensor:
    if _is_pickled(path):
        return _unpickled(path)[key]
    with safetensors.safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
        return tensor


class ImageProcessor:
    """A model's own preprocessing of images. `name` is the model, or its preprocessor's file."""

    def __init__(self, name: str) -> None:
        from PIL import Image
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        local = Path(name).expanduser()
        if (path := local if local.is_file() else fetch(name, PROCESSOR_FILE)) is None:
            raise FileNotFoundError(f"it has no {PROCESSOR_FILE}")
        self.definition = path.read_text("utf-8-sig")
        self._processor = AutoImageProcessor.from_pretrained(path.parent, trust_remote_code=False)
        self.size = self(Image.new("RGB", (64, 64)), resize=True).shape[-1]

    def __call__(self, image: Any, resize: bool) -> Tensor:
        """Returns (3, height, width). Without `resize`, it only normalises the values."""
        options = {} if resize else {"do_resize": False, "do_center_crop": False}
        pixels: Tensor = self._processor(image, return_tensors="pt", **options)["pixel_values"][0]
        return pixels
