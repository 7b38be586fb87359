"""`in_process=true`: a job of one device in the calling process, where a debugger can reach it."""

import pkgutil
import warnings
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.config.schema import Config
from shoal.trainer.launcher.job import Job
from shoal.trainer.protocol.events import Send
from shoal.trainer.protocol.run_spec import RunSpec


class InProcessJob(Job):
    """Calls what a worker would run. An error in the user's code is raised as it is."""

    def call_preflight(self, function: str, argument: Any) -> Any:
        with warnings.catch_warnings():  # a worker redirects them for good
            return pkgutil.resolve_name(f"shoal.trainer.worker.preflight:{function}")(
                argument, self.send
            )

    def settings(self) -> Config:
        config = super().settings()
        if self.plan_only or self.call_preflight("is_distributed", config):
            raise ShoalError(
                "in_process=true runs one device, and this job needs ranks of its own.\n"
                "Try strategy=single, or in_process=false."
            )
        return config

    def run_ranks(self, entry: str, jobs: list[Any], spec: RunSpec, send: Send) -> list[Any]:
        with warnings.catch_warnings():  # a worker redirects them for good
            return [pkgutil.resolve_name(entry)(*jobs[0], send)]
