"""Reads and writes a Hugging Face model's files, in a folder or from the hub. None is ever run."""

import json
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError("This needs transformers. Try pip install 'transformers>=5'.") from None
    return transformers


def split_revision(name: str) -> tuple[str, str | None]:
    """A folder as it is, or the two parts of a hub name such as owner/model@v2."""
    if os.path.exists(folder := os.path.expanduser(name)):
        return folder, None
    name, _, revision = name.partition("@")
    return name, revision or None


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Keeps transformers quiet, and words its failures as a mistake in `model.name`."""
    logging = library().logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (OSError, safetensors.SafetensorError, pickle.UnpicklingError, EOFError) as error:
        if type(error.__cause__).__name__ == "GatedRepoError":
            raise ValueError(
                f"model.name={name} is gated, and needs an account that has accepted its terms. "
                f"Try accepting them at https://huggingface.co/{name}, and then running "
                "hf auth login or setting HF_TOKEN."
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ValueError(
            f"model.name={name} cannot be loaded: {reason}. Try another spelling, fetching it "
            "again, or the path of a folder with the model."
        ) from error
    finally:
        logging.set_verbosity(level)


def find(name: str, file: str, is_needed: bool = False) -> Path | None:
    """Returns a file of the folder or hub model `name`, or None if it has no such file."""
    where, revision = split_revision(name)
    raises = dict.fromkeys(
        ("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"),
        is_needed,
    )
    with loading(name):
        path = library().utils.cached_file(where, file, revision=revision, **raises)
    return Path(path) if path else None


def read_config(name: str) -> dict[str, Any]:
    def check(values: dict[str, Any]) -> dict[str, Any]:
        if values.get("quantization_config"):
            raise ValueError(
                f"model.name={name} is quantised, which Shoal does not support. Try the model "
                "that it was made from."
            )
        # Such a key could name a kernel to download and run.
        return {key: value for key, value in values.items() if "_implementation" not in key}

    if (path := find(name, "config.json", is_needed=True)) is None:
        raise ValueError(f"model.name={name} has no config.json. Try the model's own folder.")
    return dict(json.loads(path.read_bytes(), object_hook=check))


def read_texts(name: str, files: Iterable[str]) -> dict[str, str]:
    """The text of each of these files that the model has."""
    paths = {file: find(name, file) for file in files}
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


class ImageProcessor:
    """A model's own preprocessing of images. `name` is the model, or its preprocessor's file."""

    def __init__(self, name: str) -> None:
        from PIL import Image
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        local = Path(name).expanduser()
        if (path := local if local.is_file() else find(name, PROCESSOR_FILE)) is None:
            raise FileNotFoundError(f"it has no {PROCESSOR_FILE}")
        self.definition = path.read_text("utf-8-sig")
        self._processor = AutoImageProcessor.from_pretrained(path.parent, trust_remote_code=False)
        self.size = self(Image.new("RGB", (64, 64)), resize=True).shape[-1]

    def __call__(self, image: Any, resize: bool) -> Tensor:
        """Returns (3, height, width). Without `resize`, it only normalises the values."""
        options = {} if resize else {"do_resize": False, "do_center_crop": False}
        pixels: Tensor = self._processor(image, return_tensors="pt", **options)["pixel_values"][0]
        return pixels
