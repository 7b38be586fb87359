"""`data.path=hf://datasets/OWNER/NAME`: the files of a data set on the Hugging Face hub.

`datasets` says which files make each split. They are then read as any files on disk are.
"""

import functools
import re
from pathlib import Path
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.system import hub

_NAME = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")


def is_on_hub(path: Any) -> bool:
    return isinstance(path, str) and path.startswith("hf://")


@functools.cache
def _download(
    name: str, revision: str | None, within: str
) -> tuple[dict[str, list[Path]], list[str]]:
    """`within` is one of the data set's configurations, or else a pattern of its files."""
    import datasets

    datasets.disable_progress_bars()
    is_config = not within or within in datasets.get_dataset_config_names(name, revision=revision)
    is_folder = not re.search(r"[.*]", within)
    which = (
        {"name": within or None}
        if is_config
        else {"data_dir" if is_folder else "data_files": within}
    )
    urls = datasets.load_dataset_builder(name, revision=revision, **which).config.data_files
    download = datasets.DownloadManager().download
    files = {str(split): [Path(download(url)) for url in own] for split, own in urls.items()}
    return files, [url for own in urls.values() for url in own]


def files_by_split(path: str, key: str) -> dict[str, list[Path]]:
    if (found := _NAME.fullmatch(path)) is None:
        raise ShoalError(f"{key}={path} names no data set.\nWrite it as hf://datasets/OWNER/NAME.")
    name, branch, within = found[1], found[2], (found[3] or "").strip("/")
    commit = hub.commit_of(pins := hub.REVISIONS.get([]), f"datasets/{name}", branch)
    try:
        files, urls = _download(name, commit or branch, within)
    except ImportError:
        raise ShoalError(f"{key}={path} needs datasets.\nRun pip install datasets.") from None
    except Exception as error:  # the library raises many kinds
        reason = " ".join((str(error).strip() or type(error).__name__).splitlines()[:2]).rstrip(".")
        raise ShoalError(
            f"Cannot load {key}={path}: {reason:.400}.\n"
            "Check the name, add /CONFIGURATION if it has "
            "several, or run hf auth login if it is private."
        ) from error
    if not commit and (used := re.search(r"@([0-9a-f]{40})/", urls[0])) and used[1] != branch:
        pins.append(f"datasets/{name}@{branch or 'main'}:{used[1]}")
    return files
