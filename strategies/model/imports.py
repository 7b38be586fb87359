"""Hooks on imports, for a library that a user's constructor may be the first to import."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

# What `import` and `import_module` both call for a module that is not loaded yet.
_MACHINERY, _LOAD = importlib.import_module("importlib._bootstrap"), "_find_and_load"


@contextmanager
def around_imports(context: Callable[[str], AbstractContextManager[Any]]) -> Iterator[None]:
    """Within the block, each new module is imported under `context(its name)`."""
    load = getattr(_MACHINERY, _LOAD)
    entering: set[int] = set()  # the threads that are entering it, which may itself import

    def load_under_context(name: str, *arguments: Any) -> Any:
        with ExitStack() as stack:
            if (thread := threading.get_ident()) not in entering:
                entering.add(thread)
                try:
                    stack.enter_context(context(name))
                finally:
                    entering.remove(thread)
            return load(name, *arguments)

    with mock.patch.object(_MACHINERY, _LOAD, load_under_context):
        yield


@contextmanager
def once_imported(
    name: str, context: Callable[[ModuleType], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Enters `context(module)` as soon as that module is there, and leaves it with the block."""

    @contextmanager
    def watch(imported: str) -> Iterator[None]:
        is_wanted = imported == name and name not in sys.modules
        yield
        if is_wanted:
            stack.enter_context(context(sys.modules[name]))

    with ExitStack() as stack:
        module = sys.modules.get(name)
        stack.enter_context(context(module) if module else around_imports(watch))
        yield
