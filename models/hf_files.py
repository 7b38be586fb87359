"""Reads and writes a Hugging Face model's files, in a folder or from the hub. None is ever run."""

import json
from pathlib import Path

import safetensors
from safetensors.torch import save_file
from torch import Tensor

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "chat_template.jinja"),
)
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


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


def locate_weights(name: str) -> dict[str, Path]:
    """Returns the safetensors file that holds each tensor, by the tensor's name."""
    single = find_optional(name, _SINGLE)
    index = None if single else find_optional(name, _INDEX)
    if not single and not index:
        single = find(name, _SINGLE)  # raises with the cause, if the hub was out of reach
    files = [single] if single else []
    if index:
        parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        files = [path for part in parts if (path := find(name, Path(part).name))]
    if not files:
        raise ValueError(
            f"model.name={name} has no {_SINGLE}, and pickled weights are not read. "
            "Try saving it again with save_pretrained."
        )
    locations: dict[str, Path] = {}
    for path in files:
        try:
            with safetensors.safe_open(path, "pt") as file:
                locations |= dict.fromkeys(file.keys(), path)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}. Try fetching it again.") from error
    return locations


def read_tensor(path: Path, key: str) -> Tensor:
    with safetensors.safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
        return tensor


def write_folder(folder: Path, tensors: dict[str, Tensor], assets: dict[str, str]) -> None:
    """Writes weights and small files as `from_pretrained` expects them."""
    save_file(tensors, folder / _SINGLE, {"format": "pt"})
    for name, text in assets.items():
        if name == "config.json":  # with a stale dtype, from_pretrained would round the weights
            values = {k: v for k, v in json.loads(text).items() if k != "torch_dtype"}
            dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
            text = json.dumps(values | {"dtype": dtype}, indent=2) + "\n"
        (folder / name).write_text(text, encoding="utf-8")
