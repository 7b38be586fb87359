"""Pins the revision of each model that transformers takes from the Hugging Face hub.

A name on the hub stands for a branch, which moves. Every process of a run, now and when it is
resumed, must get the files that the first one got.
"""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from unittest import mock

from shoal.strategies.model.imports import once_imported

_COMMIT = re.compile(r"[\\/]snapshots[\\/]([0-9a-f]{40})[\\/]")  # in a path of the hub's cache
REVISIONS = ContextVar[list[str]]("revisions")  # within `pinned`, for data sets on the hub


def commit_of(revisions: list[str], name: str, revision: str | None) -> str | None:
    commits = dict(pin.rsplit(":", 1) for pin in revisions)
    return commits.get(f"{name}@{revision or 'main'}")


@contextmanager
def pinned(revisions: list[str]) -> Iterator[None]:
    """Keeps to the `revisions`, each NAME@BRANCH:COMMIT, and adds one for each new name."""

    def patch(hub: ModuleType) -> AbstractContextManager[Any]:
        fetch = hub.cached_files

        def fetch_pinned(path_or_repo_id: Any, *args: Any, **kwargs: Any) -> Any:
            name, revision = str(path_or_repo_id), kwargs.get("revision")
            if os.path.exists(name):
                return fetch(path_or_repo_id, *args, **kwargs)
            if commit := commit_of(revisions, name, revision):
                return fetch(name, *args, **kwargs | {"revision": commit})
            paths = fetch(name, *args, **kwargs)
            if paths and (found := _COMMIT.search(paths[0])) and found[1] != revision:
                revisions.append(f"{name}@{revision or 'main'}:{found[1]}")
            return paths

        return mock.patch.object(hub, "cached_files", fetch_pinned)

    token = REVISIONS.set(revisions)
    try:
        with once_imported("transformers.utils.hub", patch):
            yield
    finally:
        REVISIONS.reset(token)
