"""The error and the warning for a user's mistakes, and helpers that word their messages."""

import difflib
import pickle
from collections.abc import Iterable, Sequence


class ShoalError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class CannotPickle(ShoalError, pickle.PicklingError):
    """Lightning tries to pickle hyperparameters, and leaves out those that raise this."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The model is split over the ranks, so torch.save and pickle cannot store it.\nCall "
            "trainer.save_checkpoint(path, weights_only=True) on every rank, and load that file."
        )


class ShoalWarning(UserWarning):
    """Something that the user should know, though the run can go on."""


def closest(word: object, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a misspelling of, if any."""
    matches = difflib.get_close_matches(str(word).lower(), list(candidates), n=1)
    return matches[0] if matches else None


def not_a_choice(key: str, value: object, choices: Sequence[str]) -> ShoalError:
    """Builds the error for a value that is not among `choices`, and suggests the closest one."""
    guess = closest(value, choices) or choices[0]
    return ShoalError(f"{key}={value} is not one of {', '.join(choices)}.\nTry {key}={guess}.")


def plural(count: int, noun: str, several: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"
