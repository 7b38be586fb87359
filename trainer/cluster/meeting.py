"""How the launchers find each other at the start of a job.

The store may outlive a job, in a sweep or when torchrun restarts one. So the leader gives each job
a new prefix for its keys, and hands it out in answer to a word that each launcher makes up.
"""

import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from shoal.strategies.errors import ShoalError
from shoal.strategies.herring.machines import identity
from shoal.trainer.cluster.line import Address, Line, LineDown, knock, serve
from shoal.trainer.cluster.seat import Seat

POLL_S = 0.05
_QUIET_S = 10.0  # a wait that is not worth a word
_LONGEST_SILENCE_S = 60.0


@dataclass(frozen=True)
class Member:
    host: str
    machine: str
    address: str  # as the meeting point sees it


def numbered(noun: str, numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:8])) + (", ..." if numbers[8:] else "")
    return f"{noun}{'s' if numbers[1:] else ''} {shown}"


def silence_limit(timeout_s: float) -> float:
    """After so long without a sign of life, a machine counts as lost."""
    return min(_LONGEST_SILENCE_S, timeout_s / 2)


class Meeting:
    def __init__(self, seat: Seat, timeout_s: float, say: Callable[[str], None]) -> None:
        self.address: Address = seat.meeting_point()
        self.where = f"{self.address[0]}:{self.address[1]}"
        self._seat, self._timeout, self._say = seat, timeout_s, say
        self._noun = {"torchrun": "rank", "srun": "task", "hand": "machine"}[seat.starter]
        self._start = time.monotonic()
        self._has_spoken = False

    def _mention(self, awaited: str) -> None:
        if not self._has_spoken and time.monotonic() - self._start > _QUIET_S:
            self._has_spoken = True
            self._say(f"Waiting for {awaited} at {self.where}, for up to {self._timeout:g} s.")

    def _wait(self, missing: Sequence[int]) -> None:
        awaited = numbered(self._noun, missing)
        if time.monotonic() - self._start > self._timeout:
            raise ShoalError(
                f"{awaited.capitalize()} of {self._seat.count} did not arrive at {self.where} "
                f"within {self._timeout:g} s.\nStart the job on every machine, with that address, "
                "and check the firewall; or raise strategy.timeout_s."
            )
        self._mention(awaited)
        time.sleep(POLL_S)

    def attend(self) -> tuple[Line, list[Member]]:
        if self._seat.serves_store:
            serve(self.address[1])
        own = knock(self.address, self._timeout, lambda: self._mention("an answer"))
        member = asdict(Member(socket.gethostname(), identity(), own))
        try:
            line = Line(self.address, silence_limit(self._timeout))
            job = self._follow(line, member) if self._seat.index else self._lead(line, member)
            line.prefix = f"{job}/"
            members = line.get_all(f"member/{i}" for i in range(self._seat.count))
        except LineDown as down:
            raise ShoalError(
                f"Lost {self.where} before the job had started: {down}.\nSee that machine's output."
            ) from None
        return line, [Member(**each) for each in members or []]

    def _lead(self, line: Line, member: dict[str, str]) -> str:
        job, missing = f"shoal/{secrets.token_hex(8)}", list(range(1, self._seat.count))
        line.put(f"{job}/member/0", member)
        try:
            while missing := [i for i in missing if not line.get(f"{job}/member/{i}")]:
                for word in filter(None, (line.get(f"shoal/hello/{i}") for i in missing)):
                    line.put(f"shoal/welcome/{word}", [job, self._seat.count])
                self._wait(missing)
        except ShoalError as error:
            line.put(f"{job}/outcome", str(error))
            time.sleep(1)  # for the others to read it, while the store is still there
            raise
        line.put(f"{job}/outcome", "met")
        return job

    def _follow(self, line: Line, member: dict[str, str]) -> str:
        line.put(f"shoal/hello/{self._seat.index}", word := secrets.token_hex(8))
        while not (welcome := line.get(f"shoal/welcome/{word}")):
            self._wait([0])
        job: str = welcome[0]
        if welcome[1] != self._seat.count:
            raise ShoalError(
                f"This job has {self._seat.count} {self._noun}s, and the one at {self.where} has "
                f"{welcome[1]}.\nStart all the machines alike."
            )
        line.put(f"{job}/member/{self._seat.index}", member)
        self._start += silence_limit(self._timeout) / 2  # the leader knows who is missing
        while not (outcome := line.get(f"{job}/outcome")):
            others = range(self._seat.count)
            self._wait([i for i in others if not line.get(f"{job}/member/{i}")] or [0])
        if outcome != "met":
            raise ShoalError(outcome)
        return job
