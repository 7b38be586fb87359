"""A SLURM cluster of one node, with no authentication. Start it only in a network namespace."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[None]:
    """Within the block, SLURM's commands reach the cluster. Its four GPUs are empty files."""
    folder.mkdir()
    host = socket.gethostname().partition(".")[0]
    (config := folder / "slurm.conf").write_text(_CONFIG.format(host=host, folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for index in range(4):
        (folder / f"gpu{index}").touch()
    os.environ["SLURM_CONF"] = str(config)
    with (folder / "daemons.log").open("w") as log:
        daemons = [
            subprocess.Popen([name, "-D"], stdout=log, stderr=log)
            for name in ("slurmctld", "slurmd")
        ]
    try:
        deadline = time.monotonic() + 60
        while subprocess.getoutput("sinfo -h -o %t") != "idle":
            if time.monotonic() > deadline:
                raise TimeoutError(f"SLURM did not start. See {log.name}.")
            time.sleep(0.5)
        yield
    finally:
        subprocess.run(["scancel", "--partition=all"], check=False)
        time.sleep(2)
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
