"""Shortens a traceback to the frames of the user's own code."""

import sysconfig
import traceback
from pathlib import Path

import shoal
from shoal.strategies.errors import ShoalError

_PACKAGE = Path(shoal.__file__).parent
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(folder.resolve()) for folder in _PACKAGE.iterdir()),
    str(_PACKAGE),
)


def is_user_code(filename: str) -> bool:
    """Whether a file is the user's code, and not Python's, an installed package's or Shoal's."""
    path = Path(filename)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)  # as by --user
    return not (filename.startswith("<") or is_installed) and not any(
        map(path.is_relative_to, _LIBRARIES)
    )


def format_user_traceback(error: BaseException) -> str:
    """Formats an exception with only the user's frames."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_code(f.filename)]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return "".join(lines).rstrip()


def describe(error: BaseException) -> tuple[str, bool]:
    """Returns a short message for an error, and whether it is a user error that needs no more."""
    if isinstance(error, ShoalError):
        # A DataLoader worker wraps the message in the text of its traceback.
        return str(error).rpartition("errors.ShoalError: ")[2].strip(), True
    if type(error).__name__ == "MisconfigurationException":
        return f"Lightning refuses these settings: {error}", True
    return format_user_traceback(error), False
