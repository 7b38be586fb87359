"""Shows a run: with a progress bar on a terminal, and as plain lines in a pipe and in its log."""

import contextlib
import math
import shlex
from pathlib import Path
from typing import Any, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from shoal.strategies.errors import plural
from shoal.trainer.checkpoints import catalog
from shoal.trainer.config.units import duration, near, size, speed
from shoal.trainer.launcher.summary import Summary
from shoal.trainer.protocol.events import (
    Chosen,
    Event,
    Notice,
    Printed,
    Saved,
    StageRow,
    StagesReady,
    Stepped,
    Validated,
)
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system.terminal import plain_console


def _rate(samples_per_s: float, tokens_per_s: float | None) -> str:
    rate, unit = (samples_per_s, "samples") if tokens_per_s is None else (tokens_per_s, "tokens")
    return f"{speed(rate)} {unit}/s"


def resume_override(spec: RunSpec) -> str | None:
    """Returns the override that resumes the run, or None if it has no checkpoint."""
    folder = Path(spec.config.run_dir)
    return f"resume={shlex.quote(near(folder))}" if catalog.list_folders(folder) else None


def _heading(spec: RunSpec) -> str:
    config, placement, layout = spec.config, spec.placement, spec.layout
    values: dict[str, Any] = {"strategy": config.strategy.name, "chunks": config.chunks}
    values |= {"checkpoint": config.checkpoint} | ({"schedule": layout.schedule} if layout else {})
    values |= {"strategy.shard": config.strategy.shard} if config.strategy.shard != "none" else {}
    values |= config.strategy.axes() if placement.ranks > 1 else {}
    values |= dict.fromkeys(spec.auto_keys if spec.space else (), "auto")
    settings = " ".join(f"{key}={value}" for key, value in values.items())
    where = plural(placement.ranks, "GPU")
    if placement.accelerator == "cpu":
        where = f"{plural(placement.ranks, 'CPU rank')} of {plural(placement.threads, 'thread')}"
    if placement.machines > 1:
        where += f" in {placement.machines} machines"
    if layout and layout.replicas > 1:
        where += f", as {layout.replicas} pipelines"
    if spec.servers is not None:
        where += f", with {plural(spec.servers.count, 'server')}"
    count, trained = plural(spec.parameters, "parameter"), spec.trainable_parameters
    if spec.trains and trained != spec.parameters:
        count += f" ({trained:,} trainable, {trained / spec.parameters:.2%})"
    return f"{spec.model_name}, {count}, on {where}\n{settings}"


def _ranks_of(stage: StageRow, per_stage: int) -> str:
    """In the first replica."""
    if stage.rank is None:
        return "all"
    ends = stage.rank * per_stage, (stage.rank + 1) * per_stage - 1
    return " to ".join(map(str, dict.fromkeys(ends)))


def _stage_table(stages: list[StageRow], per_stage: int) -> Table:
    table = Table(box=None, pad_edge=False)
    timed = [stage.seconds for stage in stages if stage.seconds is not None]
    more = ["split"] * (stages[0].split is not None) + ["cost per chunk"] * bool(timed)
    for name in ("stage", "rank", "layers", "parameters", *more):
        table.add_column(name, justify="left" if name == "layers" else "right", overflow="fold")
    for index, stage in enumerate(stages):
        ends = " to ".join(dict.fromkeys([stage.layers[0], stage.layers[-1]]))
        row = [
            str(index),
            _ranks_of(stage, per_stage),
            f"{len(stage.layers)}: {ends}",
            f"{stage.parameters:,}",
        ]
        if stage.split is not None:
            row.append(f"{stage.split / max(1, stage.parameters):.1%}")
        if stage.seconds is not None:
            row.append(f"{duration(stage.seconds)} ({stage.seconds / sum(timed):.0%})")
        table.add_row(*map(Text, row))
    return table


class Display:
    """Writes a run's events to the terminal and to train.log.

    The log file is opened by `begin`. Earlier lines are buffered until then.
    """

    def __init__(self) -> None:
        self._console = plain_console()
        self._file: TextIO | None = None
        self._backlog: list[Any] = []
        self._shown_notices: set[str] = set()
        self._bar: Progress | None = None
        self._spec: RunSpec

    def log(self, item: Any) -> None:
        """Writes to the log only."""
        if self._file is None:
            self._backlog.append(item)
            return
        with contextlib.suppress(OSError):  # the next checkpoint save reports a full disk
            plain_console(self._file).print(item, soft_wrap=isinstance(item, str))

    def say(self, item: Any, style: str | None = None) -> None:
        """Writes to the terminal and the log."""
        with contextlib.suppress(OSError):  # a run whose terminal has gone must still save
            self._console.print(item, style=style, soft_wrap=isinstance(item, str))
        self.log(item)

    def begin(self, spec: RunSpec) -> None:
        """Opens the log, and shows the run's heading."""
        self._spec = spec
        path = Path(spec.config.run_dir, "train.log")
        self._file = path.open("a", encoding="utf-8")
        for item in self._backlog:
            self.log(item)
        self.say(_heading(spec), "bold")
        if spec.classes:
            more = ", ..." if spec.classes[10:] else ""
            self.say(f"classes ({len(spec.classes):,}): {', '.join(spec.classes[:10])}{more}")
        if spec.start is not None:
            verb = "Resuming from" if spec.trains else "Scoring"
            self.say(f"{verb} {near(spec.start.checkpoint.folder)}")

    def _loss(self, loss: float) -> str:
        text = f"loss {loss:.4f}" if loss == 0 or 1e-3 <= abs(loss) < 1e6 else f"loss {loss:.3e}"
        if self._spec.counts_tokens and self._spec.has_perplexity:
            perplexity = math.exp(loss) if loss < 700 else math.inf
            text += f"  perplexity {perplexity:{',.2f' if perplexity < 1e6 else '.2e'}}"
        return text

    def _scores(self, scores: dict[str, float]) -> str:
        others = (f"{name} {value:.4f}" for name, value in scores.items() if name != "loss")
        texts = [*([self._loss(scores["loss"])] if "loss" in scores else []), *others]
        return "  ".join(texts) or "no targets"

    def _start_bar(self) -> None:
        columns = (
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TimeRemainingColumn(compact=True),
        )
        status = TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            *columns, status, console=self._console, transient=True, refresh_per_second=2
        )
        done = self._spec.start.position.step if self._spec.start else 0
        self._bar.add_task("", total=self._spec.total_steps, completed=done)
        self._bar.start()

    def show(self, event: Event) -> None:
        match event:
            case Notice(text) if text not in self._shown_notices:
                self._shown_notices.add(text)
                self.say(f"Note: {text}", "yellow")
            case Printed(text):
                self.say(text)
            case Chosen(best):
                chosen = " ".join(f"{k}={getattr(best.choice, k)}" for k in self._spec.auto_keys)
                chosen = " ".join(best.choice.overrides()) if self._spec.asked else chosen
                need = f"a predicted {size(max(best.memory))} of tensors on a rank"
                self.say(f"Chose {chosen}, with {need}." if chosen else f"It fits, with {need}.")
            case StagesReady(stages):
                self.say(
                    _stage_table(
                        stages,
                        min(self._spec.placement.ranks, self._spec.config.strategy.ranks_per_stage),
                    )
                )
                wanted = self._spec.config.trainer.enable_progress_bar and self._spec.trains
                wanted &= not self._spec.config.in_process  # it would draw over a debugger
                if self._console.is_interactive and wanted:
                    self._start_bar()
            case Stepped(step, loss, samples_per_s, tokens_per_s, peaks, shown):
                status = f"{_rate(samples_per_s, tokens_per_s)}  "
                status += "no targets" if loss is None else self._loss(loss)
                status += "".join(f"  {name} {value:.4g}" for name, value in shown.items())
                if self._bar is not None:
                    self._bar.update(self._bar.task_ids[0], completed=step, description=status)
                if peaks is not None:
                    total = f"/{self._spec.total_steps}" if self._spec.total_steps else ""
                    as_lines = self._bar is None and self._spec.config.trainer.enable_progress_bar
                    (self.say if as_lines else self.log)(f"step {step}{total}  {status}")
            case Saved(step):
                self.say(f"saved step {step}")
            case Validated(step, scores, _) if self._spec.trains:
                self.say(f"validation at step {step}  {self._scores(scores)}")

    def _closing_rows(self, summary: Summary) -> dict[str, str]:
        rows = {}
        if summary["train_loss"] is not None and self._spec.trains:
            rows["last step"] = self._loss(summary["train_loss"])
        if summary["val_samples"] is not None:
            scores = {
                k[4:]: v for k, v in summary.items() if k.startswith("val_") and v is not None
            }
            samples = plural(scores.pop("samples"), "sample")
            rows["validation"] = f"{self._scores(scores)}  on {samples}"
        if (best := summary["best"]) and (
            best["step"] != summary["steps"] or summary["stopped_by"]
        ):
            where = near(Path(self._spec.config.run_dir, catalog.FOLDER, "best"))
            rows["best"] = f"step {best['step']}  {best['monitor']} {best['value']:.4f}  {where}"
        if summary["samples_per_s"] is not None:
            rows["speed"] = _rate(summary["samples_per_s"], summary["tokens_per_s"])
        if summary["step_s"] is not None:
            step, wait = duration(summary["step_s"]), duration(summary["data_wait_s"])
            rows["speed"] += f"  {step} a step, {wait} of it waiting for data"
        if summary["mfu"] is not None:
            rows["MFU"] = f"about {summary['mfu']:.1%} of the devices' peak FLOP/s"
        if summary["peak_memory_bytes"] is not None:
            peaks = summary["peak_memory_bytes"]
            rows["peak memory"] = ", ".join(map(size, peaks)) + (" by rank" if peaks[1:] else "")
        if (shares := summary["idle_share"]) is not None:
            rows["idle"] = ", ".join(f"{share:.0%}" for share in shares) + " by rank" * bool(
                shares[1:]
            )
            rows["idle"] += f"; {summary['idle_share_in_theory']:.0%} in theory" * bool(
                summary["schedule"]
            )
            rows["timeline"] = near(Path(self._spec.config.run_dir, "timeline.png")) + " and .json"
        if self._spec.config.trainer.profiler:
            rows["profile"] = near(Path(self._spec.config.run_dir, "profile"))
        rows["run folder"] = near(Path(self._spec.config.run_dir))
        if summary["status"] == "interrupted" and (override := resume_override(self._spec)):
            rows["to continue"] = override
        return rows

    def end(self, summary: Summary) -> None:
        """Shows the closing summary, and closes the log."""
        if self._bar is not None:
            self._bar.stop()
        if summary["status"] != "failed":
            steps, seconds = plural(summary["steps"], "step"), duration(summary["wall_s"])
            done = f"after {steps}" if self._spec.trains else "scoring"
            why = f", stopped early by {summary['stopped_by']}" if summary["stopped_by"] else ""
            self.say(f"{summary['status'].capitalize()} {done} in {seconds}{why}", "bold")
            for name, text in self._closing_rows(summary).items():
                self.say(f"  {name:13}{text}")
        if "error" in summary:
            self.log(summary["error"])
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
