"""Runs each argument as a command of Shoal's, in one launcher, to import torch only once.

It prints each one's exit status, and ends what each wrote to stderr with a form feed.
"""

import sys

from shoal.trainer import cli

if __name__ == "__main__":
    for line in sys.argv[1:]:
        sys.argv, code = ["shoal", *line.split()], 0
        try:
            cli.main()
        except SystemExit as stop:
            code = stop.code or 0
        print(f"exit {code}", flush=True)
        print("\f", end="", file=sys.stderr, flush=True)
