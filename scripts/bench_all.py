"""Reruns the benchmarks, and writes their tables into the page that lists them.

The page is the list: each `<!-- run NAME: COMMAND -->` in it is run, and what the command prints
replaces the lines up to the next `<!-- end -->`. GPUs are used where there are any. A benchmark
that cannot run here is named, and its table stays as it was.
"""

import argparse
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
BLOCK = re.compile(r"<!-- run ([\w-]+): (.*?) -->\n(.*?)<!-- end -->", re.DOTALL)


def output_of(command: str) -> str | None:
    script, *words = shlex.split(command)
    done = subprocess.run([sys.executable, SCRIPTS / script, *words], stdout=subprocess.PIPE)
    return None if done.returncode else done.stdout.decode().strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--page", type=Path, default=SCRIPTS.parent / "docs/benchmarks.md")
    parser.add_argument("--list", action="store_true", help="only show the names and commands")
    arguments = parser.parse_args()
    commands = {
        name: command for name, command, _ in BLOCK.findall(arguments.page.read_text("utf-8"))
    }
    if unknown := [name for name in arguments.names if name not in commands]:
        sys.exit(f"There is no benchmark {unknown[0]}.\nTry one of {', '.join(commands)}.")
    failed = []
    for name in arguments.names or commands:
        print(f"{name}: {commands[name]}", flush=True)
        if arguments.list:
            continue
        start = time.monotonic()
        if (text := output_of(commands[name])) is None:
            failed.append(name)
            continue
        page = arguments.page.read_text("utf-8")
        block = next(block for block in BLOCK.finditer(page) if block[1] == name)
        page = f"{page[: block.start(3)]}{text}\n\n{page[block.end(3) :]}"
        arguments.page.write_text(page, "utf-8")
        print(f"{text}\n({(time.monotonic() - start) / 60:.1f} min)\n", flush=True)
    if failed:
        sys.exit(f"These failed, and their tables are as before: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
