"""Trains public Lightning packages under each strategy, against stock Lightning on one device.

It installs them into a folder of its own, with a torch that torchvision works with: about 8 GB.
Every weight, buffer, logged value and prediction is compared, in float64 and without dropout.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
PACKAGES = (
    "torch==2.14.1 torchvision==0.29.1 lightning==2.6.6 pytorch-lightning==2.6.6 "
    "pytorch-forecasting==1.8.0 darts[torch]==0.48.1 chemprop==2.3.1 torch_geometric==2.8.1 "
    "lightly==1.6.0 gluonts[torch]==0.17.0 neuralforecast==3.3.0 pytorch_tabular==1.2.0"
)


def install(folder: Path) -> Path:
    """Returns the folder's Python."""
    python, stamp = folder / "bin/python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != PACKAGES:
        venv.create(folder, with_pip=True)
        command = [python, "-m", "pip", "install", "-q", *PACKAGES.split(), "-e", SCRIPTS.parent]
        subprocess.run(command, stdout=sys.stderr, check=True)
        stamp.write_text(PACKAGES)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of recipes or strategies; by default, all")
    parser.add_argument("--folder", type=Path, default=SCRIPTS.parent / "build/projects")
    arguments = parser.parse_args()
    command = [install(arguments.folder.absolute()), "-m", "projects.cells", *arguments.names]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    sys.exit(subprocess.run(command, cwd=SCRIPTS, env=environment).returncode)


if __name__ == "__main__":
    main()
