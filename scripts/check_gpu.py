"""Checks Shoal on this machine's GPUs, within 8 minutes and with no network, and prints two tables.

It runs the CUDA tests, and the command line under each strategy against one process. On a single
GPU, two ranks share it as if each were a machine: that checks NCCL's results, and not its speed.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from bench import small_convnet
from bench.llama import Sizes
from bench.runs import SCRIPTS, describe_cpu, mib, print_table

from shoal.trainer.checkpoints import load_weights
from shoal.trainer.system.hardware import usable_cores

CHECKS_END, ALL_END = 0.45, 0.97  # shares of the time allowed
SHOAL = [sys.executable, "-c", "from shoal.trainer.cli import main; main()"]
SHORT = "data.batch_size=8 trainer.max_steps=4 trainer.limit_val_batches=2 save_every_n_steps=2"
MODELS = {
    "lm": "model.layers=2 model.dim=32 model.tie_embeddings=true data.seq_len=32",
    "convnet": small_convnet.JOB,
    "contrastive": "model.layers=2 model.dim=32 data.seq_len=32 optimizer=sgd "
    "task._target_=bench.two_passes.contrastive",
    "chat": "model=hf_causal_lm model.name={folder}/llama data=chat data.tokenizer=bytes "
    "data.path={folder}/chats.jsonl data.cache_dir={folder}/cache data.pack=true "
    "data.seq_len=256 lora.rank=4 optimizer=sgd",
}
SPLITS = {  # each row's model, and its settings
    "pipe": ("lm", "strategy=pipe chunks=4 checkpoint=except_last"),
    "ddp": ("lm", "strategy=ddp chunks=2"),
    "ddp_herring": ("lm", "strategy=ddp_herring strategy.ranks_per_machine=1"),
    "ddp_syncbn": ("convnet", "strategy=ddp_syncbn"),
    "fsdp": ("lm", "strategy=fsdp chunks=2"),
    "tensor_parallel": ("lm", "strategy=ddp strategy.tensor_parallel=2 chunks=2"),
    "context_parallel": ("chat", "strategy=ddp strategy.context_parallel=2"),
    "two_passes": ("contrastive", "strategy=fsdp chunks=2"),
    "packed_lora": ("chat", "strategy=fsdp checkpoint=selective"),
    "compiled": ("lm", "strategy=fsdp compile=true"),
}
RESUMED = ("pipe", "ddp", "ddp_herring", "ddp_syncbn", "fsdp", "tensor_parallel")
PRECISIONS = ("64-true", "bf16-mixed")
FLOAT64, BFLOAT16 = 1e-9, 0.02  # tolerances: of a weight, and relative of the validation loss
FLOAT32_NORMS = 1e-6  # of a weight of Llama, whose norms compute in float32
# The timed Llama, which on a GPU has 1.1 billion parameters.
TIMED = {"cuda": Sizes(16, 2048, 128_256, 2048, 4, True), "cpu": Sizes(2, 64, 512, 32, 4, True)}
TIMED_STEPS = 14
TARGETS = {"a tuned loop": ("loop", 1.0), "transformers' `Trainer`": ("trainer", 1.3)}


class Failed(Exception):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Failed(fault)


def summary_of(run: Path) -> dict[str, Any]:
    require((run / "summary.json").exists(), "the job did not start")
    summary = json.loads((run / "summary.json").read_text())
    require(summary["status"] == "finished", summary.get("error") or summary["status"])
    return summary


def weight_gap(run: Path, reference: Path) -> str:
    ours, theirs = load_weights(run), load_weights(reference)
    gaps = {name: (ours[name] - theirs[name]).abs().max().item() for name in theirs}
    tolerance = FLOAT32_NORMS if reference.parent.name == "chat" else FLOAT64
    for name, gap in gaps.items():
        require(gap <= tolerance, f"{name} differs by {gap:.1e}")
    return f"weights within {max(gaps.values()):.0e}"


def loss_gap(run: Path, reference: Path) -> str:
    gap = abs(summary_of(run)["val_loss"] / summary_of(reference)["val_loss"] - 1)
    require(gap <= BFLOAT16, f"the validation loss differs by {gap:.1%}")
    return f"validation loss within {gap:.2%}"


class Machine:
    """Runs commands on this machine's devices, each with a log in `folder`, until `deadline`."""

    def __init__(self, accelerator: str, folder: Path) -> None:
        self.accelerator, self.folder = accelerator, folder
        self.gpus = torch.cuda.device_count() if accelerator == "cuda" else 0
        self.deadline = 0.0

    def run(
        self, name: str, command: Sequence[str], environments: Sequence[Mapping[str, str]] = ({},)
    ) -> tuple[int, str]:
        """Starts the command once for each environment. Returns the worst status and the output."""
        with (log := self.folder / f"{name}.log").open("w") as file:
            options: dict[str, Any] = {"stdout": file, "stderr": file, "cwd": SCRIPTS.parent}
            processes = [
                subprocess.Popen(command, env={**os.environ, **own}, process_group=0, **options)
                for own in environments
            ]
        try:
            status = max(abs(each.wait(self.deadline - time.monotonic())) for each in processes)
        except subprocess.TimeoutExpired:
            raise Failed(f"out of time; see {log.name}") from None
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return status, log.read_text(errors="replace")

    def shoal(self, name: str, line: str, *paths: str, split: bool = True) -> str:
        """Runs a command of Shoal, on two ranks if it is `split`. Returns its output."""
        command = [*SHOAL, *line.split(), *paths, f"trainer.accelerator={self.accelerator}"]
        command += [f"run_dir='{self.folder / name}'", "strategy.timeout_s=120"]
        environments: list[dict[str, str]] = [{}]
        shares_a_device = self.gpus == 1 or (not self.gpus and name == "pipe")  # rehearses both
        if split and not shares_a_device:
            command += ["trainer.devices=2"]
        elif split:
            command += ["trainer.devices=1", "trainer.num_nodes=2"]
            with socket.create_server(("127.0.0.1", 0)) as server:
                meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
            meeting |= {"NCCL_SOCKET_IFNAME": "lo"}
            environments = [meeting | {"NODE_RANK": n, "NCCL_HOSTID": f"host{n}"} for n in "01"]
        status, output = self.run(name, command, environments)
        is_sweep = "-m" in command  # whose jobs are judged one by one
        require(is_sweep or not status, " ".join(output.splitlines()[-2:]))
        return output


def run_tests(machine: Machine) -> str:
    workers = str(min(6, usable_cores() // 3))
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", workers]
    own = {"PYTEST_ADDOPTS": ""} | ({} if machine.gpus else {"CUDA_VISIBLE_DEVICES": ""})
    status, output = machine.run("tests", [*command, "-p", "no:cacheprovider"], [own])
    counts = re.sub(r", \d+ (deselected|warnings?)", "", output.splitlines()[-1])
    require(not status and ("passed" if machine.gpus else "skipped") in counts, counts)
    return counts


def train_in_each_precision(machine: Machine, name: str, line: str, split: bool) -> list[Path]:
    own = line.format(folder=machine.folder)
    sweep = f"train -m {SHORT} {own} trainer.precision={','.join(PRECISIONS)}"
    machine.shoal(name, sweep, split=split)
    return [machine.folder / name / str(job) for job in range(len(PRECISIONS))]


def compare(runs: Future[list[Path]], references: Future[list[Path]], precision: int) -> str:
    run, reference = runs.result()[precision], references.result()[precision]
    summary_of(run), summary_of(reference)
    passes = 1 + (run.parent.name == "two_passes")
    require(summary_of(run)["passes"] == passes, f"not {passes} passes")
    return (weight_gap, loss_gap)[precision](run, reference)


def resume(machine: Machine, strategy: str, runs: Future[list[Path]]) -> str:
    """Goes on from the middle of the float64 run."""
    whole, name = runs.result()[0], f"{strategy}_resumed"
    machine.shoal(name, "train", f"resume='{whole}/checkpoints/step_2'")
    return weight_gap(machine.folder / name, whole)


def timeline(machine: Machine) -> str:
    line = f"train {SHORT} {MODELS['lm']} strategy=pipe chunks=4 timeline=true trainer.max_steps=8"
    machine.shoal("timeline", line)
    idle = summary_of(run := machine.folder / "timeline")["idle_share"]
    require(len(idle) == 2 and all(0 <= share < 1 for share in idle), f"idle shares of {idle}")
    require((run / "timeline.png").exists(), "no picture")
    return f"idle {idle[0]:.0%} and {idle[1]:.0%}"


def plan(machine: Machine) -> str:
    output = machine.shoal("plan", f"plan {MODELS['lm']} plan.seconds=0.2")
    require(choice := re.findall(r"strategy=\w+", output), "it chose nothing")
    return f"chose {choice[-1]}"


def attempt(check: Callable[[], Any]) -> tuple[bool, Any]:
    """Whether the check has passed, and its result or else the fault."""
    try:
        return True, check()
    except Exception as error:
        fault = str(error) if isinstance(error, Failed) else repr(error)
        return False, "FAILED: " + " ".join(fault.replace("|", "/").split())[:200]


def write_chat_job(folder: Path) -> None:
    """A tiny Llama whose files are in bfloat16, as most are, and conversations for it."""
    model = transformers.LlamaForCausalLM(Sizes(2, 64, 512, 256, 8).config())
    transformers.logging.disable_progress_bar()
    model.bfloat16().save_pretrained(folder / "llama")
    chats = ({"prompt": f"{n} times a?", "completion": "a" * (1 + n % 40)} for n in range(300))
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def check_results(machine: Machine) -> dict[str, tuple[bool, Any]]:
    """Runs the checks side by side. None waits for one that was submitted after it."""
    write_chat_job(machine.folder)
    with ThreadPoolExecutor(max(2, usable_cores() // 2)) as pool:
        train = partial(pool.submit, train_in_each_precision, machine)
        checks = {"CUDA tests": pool.submit(run_tests, machine).result}
        single = {model: train(model, line, False) for model, line in MODELS.items()}
        runs = {
            strategy: train(strategy, f"{MODELS[model]} {more}", True)
            for strategy, (model, more) in SPLITS.items()
        }
        for strategy, (model, _) in SPLITS.items():
            for index, precision in enumerate(PRECISIONS):
                against = partial(compare, runs[strategy], single[model], index)
                checks[f"`{strategy}` against one process, {precision}"] = against
            if strategy in RESUMED:
                resumed = pool.submit(resume, machine, strategy, runs[strategy])
                checks[f"`{strategy}` saved and resumed"] = resumed.result
        checks["the timeline"] = pool.submit(timeline, machine).result
        checks["the planner"] = pool.submit(plan, machine).result
        return {name: attempt(check) for name, check in checks.items()}


def measure(machine: Machine) -> dict[str, tuple[bool, Any]]:
    """Times one job at a time, on one device."""
    sizes = TIMED[machine.accelerator]

    def shoal() -> Any:
        line = f"train trainer.max_steps={TIMED_STEPS} compile=true keep_checkpoints=0"
        machine.shoal("timed", line, *sizes.overrides(machine.folder / "config"), split=False)
        return summary_of(machine.folder / "timed")

    def peer(name: str) -> Any:
        arguments = name, json.dumps(sizes), machine.accelerator, str(TIMED_STEPS)
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # or `Trainer` takes all
        command = [sys.executable, "-m", "bench.llama", *arguments]
        status, output = machine.run(name, command, [{"CUDA_VISIBLE_DEVICES": first}])
        require(not status, output[-200:])
        return json.loads(re.findall(r"^{.tokens_per_s.*", output, re.MULTILINE)[-1])

    jobs = {"Shoal": shoal} | {title: partial(peer, name) for title, (name, _) in TARGETS.items()}
    return {title: attempt(job) for title, job in jobs.items()}


def speed_rows(speeds: dict[str, tuple[bool, Any]], has_targets: bool) -> list[list[str]]:
    """A target that is missed counts as a failure in `speeds`."""
    rows, ours = [], speeds["Shoal"][1] if speeds["Shoal"][0] else None
    for title, (passed, figures) in speeds.items():
        if not passed:
            rows.append([title, figures, "", "", ""])
            continue
        lead = ours and ours["tokens_per_s"] / figures["tokens_per_s"]
        verdict = f"{lead:.2f}" if lead else ""
        if lead and has_targets and title in TARGETS and lead < (target := TARGETS[title][1]):
            verdict, speeds[title] = f"FAILED: {verdict}, under {target}", (False, figures)
        share = f"{ours['mfu'] / lead:.0%}" if ours and ours.get("mfu") else ""
        speed, peak = f"{figures['tokens_per_s']:,.0f}", mib(figures["peak_memory_bytes"])
        rows.append([title, speed, share, peak, verdict])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on two CPU ranks")
    parser.add_argument("--logs", type=Path, help="a new folder, for the runs and their output")
    parser.add_argument("--minutes", type=float, help="the time allowed: 8, or with --cpu 20")
    arguments, start = parser.parse_args(), time.monotonic()
    if not arguments.cpu and not torch.cuda.is_available():
        sys.exit("torch can use no CUDA GPU here.\nTry --cpu, which rehearses the checks.")
    if arguments.logs and arguments.logs.exists():
        sys.exit(f"{arguments.logs} exists.\nName a new folder.")
    folder = (arguments.logs or Path(tempfile.mkdtemp(prefix="shoal-check-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The runs and their output go to {folder}.", file=sys.stderr, flush=True)
    os.environ["PYTHONPATH"] = f"{SCRIPTS.parent}{os.pathsep}{SCRIPTS}"  # for the small convnet
    machine = Machine("cpu" if arguments.cpu else "cuda", folder)
    names = [torch.cuda.get_device_name(index) for index in range(min(2, machine.gpus))]
    shared = ", which two ranks share" * (machine.gpus == 1)
    print(f"{' and '.join(names) or describe_cpu()}{shared}; torch {torch.__version__}\n")

    seconds = 60 * (arguments.minutes or (20 if arguments.cpu else 8))
    machine.deadline = start + CHECKS_END * seconds
    results = check_results(machine)
    print_table(["check", "result"], [(name, text) for name, (_, text) in results.items()])
    machine.deadline = start + ALL_END * seconds
    speeds = measure(machine)
    header = ["a Llama in bf16-mixed", "tokens/s", "MFU", "peak MiB", "Shoal's speed over it"]
    print_table(header, speed_rows(speeds, has_targets=not arguments.cpu))
    passed = [each for each, _ in (*results.values(), *speeds.values())]
    print(f"{sum(passed)} of {len(passed)} passed, in {time.monotonic() - start:.0f} s.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
