"""`trainer.profiler`: Lightning's profilers, writing into the run's folder."""

from pathlib import Path

from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

_PROFILERS = {"pytorch": PyTorchProfiler, "simple": SimpleProfiler, "advanced": AdvancedProfiler}


def build_profiler(name: str | None, folder: Path, rank: int) -> Profiler | None:
    return _PROFILERS[name](folder / "profile", f"rank{rank}") if name else None
